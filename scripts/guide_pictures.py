"""Runs the named guides, such as `first-op`, and keeps the picture that each one draws."""

import sys

from tests import pages
from tests.processes import ROOT

for name in sys.argv[1:]:
    pages.run(ROOT / "docs" / "guides" / f"{name}.md", keep_in=ROOT / "docs" / "images")
