import re

import pytest

from tests.pages import MXNET_PAGES, PAGES, PEER_PAGES, script
from tests.processes import MXNET_PYTHON, ROOT, run_python

RUN = """
    import sys
    from pathlib import Path
    from tests import pages

    for page in sys.argv[1:]:
        pages.run(Path(page))
    """


def test_the_code_of_the_readme_and_the_docs_runs():
    pages = [page for page in PAGES if script(page) and page not in PEER_PAGES]
    printed = run_python(RUN, *(page for page in pages if page not in MXNET_PAGES), env={"MPLBACKEND": "agg"})
    printed += run_python(RUN, *MXNET_PAGES, python=MXNET_PYTHON)
    assert sorted(re.findall(r"(?m)^ran (\S+\.md)$", printed)) == sorted(page.name for page in pages)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / (link or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.+)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()})" not in readme] == []
