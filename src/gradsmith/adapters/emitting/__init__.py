"""The parts of an emitted module that are the same for every target of `gs.emit`."""
