"""Runs the Python blocks of a page of the docs as one script, in a folder of its own."""

import os
import re
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

from tests.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# Its environment has no other framework.
MXNET_PAGES = [ROOT / "docs" / "mxnet.md"]
# It needs transformers, and downloads a model.
PEER_PAGES = [ROOT / "docs" / "guides" / "pretrained-model.md"]


def script(page):
    return "\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text(encoding="utf-8")))


def run(page, keep_in=None):
    """`keep_in` is a folder for the picture that a guide draws."""
    with tempfile.TemporaryDirectory() as folder:
        # In a file, since graph compilers read the source.
        path = Path(folder) / f"{page.stem}_page.py"
        path.write_text(script(page), encoding="utf-8")
        os.chdir(folder)
        sys.path.insert(0, folder)
        try:
            runpy.run_path(str(path), run_name="__main__")
            if keep_in:
                shutil.copy(f"{page.stem}.png", keep_in)
        finally:
            sys.path.remove(folder)
            os.chdir(ROOT)
    print(f"ran {page.name}")
