import pickle
import sys

import pytest

import gradsmith as gs
from gradsmith.cli import targets

OP = "import gradsmith as gs\n\n@gs.op\ndef double(x):  # grüße, 温度\n    return 2 * x\n"


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(targets, "_FOLDERS", set())
    yield
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def write(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.py", OP),
        ("bom.py", OP.encode("utf-8-sig")),
        ("crlf.py", OP.replace("\n", "\r\n")),
        ("declared.py", ("# coding: gbk\n" + OP.replace("grüße", "")).encode("gbk")),
        ("my ops/Größe (2).v1.py", OP),
        ("c:d.py", OP),
        ("json.py", OP),
    ],
)
def test_a_file_loads_however_it_was_saved_or_named(tmp_path, name, content):
    write(tmp_path, {name: content})
    op = targets.load(f"{name}:double")
    assert op(3.0) == 6
    assert targets.load(f"{tmp_path / name}:double") is op
    assert pickle.loads(pickle.dumps(op)) is op
    assert hasattr(sys.modules["json"], "dumps")


def test_a_module_and_a_dotted_name(tmp_path):
    write(tmp_path, {"dotted/__init__.py": "", "dotted/ops.py": "class Outer:\n    inner = 5"})
    assert targets.load("gradsmith.ops:rbf") is gs.ops.rbf
    assert targets.load("dotted.ops:Outer.inner") == 5


def test_a_file_in_a_package_has_relative_imports(tmp_path):
    files = {"__init__.py": "top = 1", "one.py": "n = 1", "two.py": "from .one import n\nn += 1"}
    write(tmp_path, {f"deep/pkg/{name}": text for name, text in files.items()})
    assert targets.load("deep/pkg/two.py:n") == 2
    assert targets.load("deep/pkg/__init__.py:top") == 1


def test_two_files_of_one_name_each_get_their_own_neighbours(tmp_path):
    for folder in ("old", "new"):
        write(tmp_path, {f"{folder}/op.py": "from near import n", f"{folder}/near.py": f"n = {folder!r}"})
    assert [targets.load(f"{folder}/op.py:n") for folder in ("old", "new")] == ["old", "new"]


def test_a_script_sees_no_arguments_and_prints_to_stderr(tmp_path, capfd):
    script = (
        "import argparse, os\nargparse.ArgumentParser().parse_args()\nprint('a')\nos.write(1, b'b')\nn = 1"
    )
    write(tmp_path, {"script.py": script})
    assert targets.load("script.py:n") == 1
    out, err = capfd.readouterr()
    assert (out, sorted(err.replace("\n", ""))) == ("", ["a", "b"])


@pytest.mark.parametrize(
    ("target", "content", "words"),
    [
        ("op.py", "", "is not a target"),
        ("op.py:", "", "is not a target"),
        ("absent.py:f", "", "There is no file `absent.py`"),
        ("./:f", "", "is a folder"),
        ("absent.module:f", "", "There is no module `absent.module`"),
        ("op.py:duble", OP, "has no `duble`.\nDid you mean `double`?"),
        ("op.py:f", "x = 1\ndef f(:", r"SyntaxError: .*line 2"),
        ("op.py:f", "x = 1\nimport absent", r"\(op.py, line 2\): ModuleNotFoundError"),
        ("op:f", "import absent", "fails to import .* No module named 'absent'"),
        ("op.py:f", "raise ValueError('one\\ntwo')", "ValueError: one two"),
        ("op.py:f", "import sys\nsys.exit(0)", "exits while it is imported"),
        ("op.py:f", "f = 1".encode("utf-16"), "Save it as UTF-8"),
        ("op.py:f", "f = 'größe'".encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_bad_input_gets_one_clear_message(tmp_path, target, content, words):
    write(tmp_path, {"op.py": content})
    with pytest.raises(gs.GradsmithError, match=words) as caught:
        targets.load(target)
    assert len(str(caught.value).splitlines()) == 2
    assert "op" not in sys.modules or "duble" in target
