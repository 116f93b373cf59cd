"""Fails if a folder of the source has more files than a reader can take in at a glance."""

import sys
from pathlib import Path

MOST_FILES = 15

source = Path(__file__).parents[1] / "src" / "gradsmith"
for package in source.rglob("__init__.py"):
    count = sum(path.is_file() for path in package.parent.iterdir())
    if count > MOST_FILES:
        sys.exit(f"{package.parent} has {count} files, and the limit is {MOST_FILES}. Split it by job.")
