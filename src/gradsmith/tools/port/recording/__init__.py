"""What `gs.record` and `gs.diff` share: a recording, its file, and how one call of it is run and judged."""
