"""The report that every tool shares."""

import io
import json
import math
from html.parser import HTMLParser

import pytest
from rich.console import Console

import gradsmith as gs
from gradsmith.tools.report import Finding, Report
from gradsmith.tools.report.layout import Table

HOSTILE = '<script>alert("x")</script>[red]:smile:{{ 7 * 7 }}'


class Sample(Report):
    def __init__(self, *severities, text="layer"):
        self.findings = [Finding(f"code-{one}", one, text, text, text) for one in severities]
        self.text = text

    def _title(self):
        return self.text

    def _tables(self):
        return [
            Table(self.text, (self.text, "size"), [(self.text, "12")]),
            Table("Only on the page", ("a",), [("b",)], in_terminal=False),
            Table("Empty", ("a",), []),
        ]

    def _data(self):
        return {"figures": [math.nan, -math.inf, 1.5]}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, text):
        self.texts.append(text)


def test_only_errors_fail_unless_strict():
    Sample("note").assert_ok(strict=True)
    Sample("warning").assert_ok()
    assert (Sample("warning", "note").ok, Sample("error").ok) == (True, False)
    with pytest.raises(AssertionError, match="code-warning") as caught:
        Sample("warning", "note").assert_ok(strict=True)
    assert isinstance(caught.value, gs.GradsmithError)
    assert "code-note" not in str(caught.value)


def test_the_worst_comes_first_and_tables_go_where_they_belong():
    report = Sample("note", "error", "warning", "error")
    for shown in (str(report), report._repr_html_()):
        assert "2 errors, 1 warning, 1 note" in shown
        assert shown.index("code-error") < shown.index("code-warning") < shown.index("code-note")
        assert "Empty" not in shown
    assert "Only on the page" not in str(report)
    assert "Only on the page" in report._repr_html_()


def test_the_terminal_shows_ten_of_a_kind_and_counts_the_rest():
    shown = str(Sample(*["warning"] * 25, "note"))
    assert shown.count("code-warning at layer") == 10
    assert "15 more" in shown
    assert "code-note" in shown


def test_findings_with_one_cause_are_one_entry_with_their_places():
    report = Sample()
    report.findings = [Finding("lost", "warning", f"w{index}", "Cut off.", "") for index in range(40)]
    report.findings.append(Finding("lost", "warning", "other", "Never called.", ""))
    for shown in (" ".join(str(report).split()), report._repr_html_()):
        assert (shown.count("warning lost"), shown.count("Cut off.")) == (2, 1)
        assert "w10, w11 and 28 more" in shown
    assert len(json.loads(report._json())["findings"]) == 41


def test_text_stays_text_on_a_page_that_needs_no_other_file(tmp_path):
    Sample("error", text=HOSTILE).save(tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text())
    assert not page.tags & {"script", "link", "img", "iframe"}
    assert not page.attributes & {"src", "href"}
    assert sum(HOSTILE in text for text in page.texts) == 8


@pytest.mark.parametrize(
    ("encoding", "shown"), [("cp1252", "é\\u5c64"), ("cp932", "\\xe9層"), ("utf-8", "é層")]
)
def test_a_report_prints_in_any_encoding(monkeypatch, encoding, shown):
    monkeypatch.setattr("sys.stdout", stdout := io.TextIOWrapper(io.BytesIO(), encoding))
    print(Sample("error", text="é層"), flush=True)
    assert stdout.buffer.getvalue().decode(encoding).count(shown) == 7
    assert str(Sample("error")).isascii()


def test_text_stays_text_in_the_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    assert str(Sample("error", text=HOSTILE)).count(HOSTILE) == 7
    console = Console(force_terminal=True, color_system=None)
    with console.capture() as captured:
        console.print(Sample("error", text="a\x1b[2Jb\udc80"))
    assert "\x1b" not in captured.get()
    assert r"a\x1b[2Jb\udc80" in captured.get()


def test_long_words_are_folded_to_the_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    shown = str(Sample("error", text="q" * 100))
    assert max(map(len, shown.splitlines())) <= 40
    assert shown.count("q") == 700


def test_a_narrow_terminal_leaves_out_spare_columns_first(monkeypatch):
    report = Sample()
    report._tables = lambda: [
        Table("t", ("name", "kind", "size"), [("n" * 20, "k" * 12, "1")], 2, spare=["kind"])
    ]
    for columns, shows_kind in ((40, True), (39, False)):
        monkeypatch.setenv("COLUMNS", str(columns))
        assert ("n" * 20 in str(report), "k" * 12 in str(report)) == (True, shows_kind)


def test_backticks_mark_code_on_the_page():
    assert "<p>use <code>a &lt; b</code> here</p>" in Sample("note", text="use `a < b` here")._repr_html_()
    assert "<p>one ` alone</p>" in Sample("note", text="one ` alone")._repr_html_()


def test_a_quoted_line_is_code_on_the_page():
    page = Sample("note", text="Wrong.\nLine 7: return `a` < b")._repr_html_()
    assert "Line 7: <code>return `a` &lt; b</code>" in page


def test_json_is_strict(tmp_path):
    Sample("error").save(tmp_path / "report.json")
    saved = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert (saved["ok"], saved["figures"]) == (False, ["nan", "-inf", 1.5])
    assert list(saved["findings"][0]) == ["code", "severity", "where", "message", "fix"]


def test_a_bad_destination_leaves_nothing_behind(tmp_path):
    (tmp_path / "folder.html").mkdir()
    cases = {
        "report.txt": "End the name",
        "missing/report.html": "Cannot write",
        "folder.html": "Cannot write",
    }
    for name, message in cases.items():
        with pytest.raises(gs.GradsmithError, match=message):
            Sample().save(tmp_path / name)
    with pytest.raises(gs.GradsmithError, match="needs a path"):
        Sample().save(3)
    assert [path.name for path in tmp_path.iterdir()] == ["folder.html"]
