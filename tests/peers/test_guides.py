"""The guides whose code needs more than `make test` installs."""

import pytest

from tests.pages import PEER_PAGES
from tests.processes import run_python


@pytest.mark.parametrize("page", PEER_PAGES, ids=lambda page: page.name)
def test_its_code_runs(page):
    code = (
        "import sys, pathlib, tests.pages, tests.peers.conftest; tests.pages.run(pathlib.Path(sys.argv[1]))"
    )
    assert f"ran {page.name}" in run_python(code, page, env={"MPLBACKEND": "agg"})
