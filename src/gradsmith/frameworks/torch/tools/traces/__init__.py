"""The tracer behind `gs.lift` and `gs.fuse`, which turns a run of torch code into formulas."""
