import io
import sys

import pytest

import gradsmith as gs
from gradsmith.cli import main


@pytest.fixture
def show(capsys, monkeypatch, tmp_path):
    def run(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["gradsmith", "show", *arguments])
        with pytest.raises(SystemExit) as raised:
            main()
        return raised.value.code, "".join(capsys.readouterr())

    return run


def test_alone_it_lists_the_catalogue(show):
    code, text = show()
    assert code == 0
    assert set(gs.ops.__all__) <= set(text.split())


def test_an_op_of_the_catalogue(show):
    code, text = show("sign_ste")
    assert code == 0
    for part in ("straight-through", "dx = where(bit, dy, 0.0)", "128 bytes", "▁" * 32 + "█" * 33):
        assert part in text


@pytest.mark.parametrize(("encoding", "name"), [("cp932", r"Ball\xe9"), ("cp1252", "Ballé")])
def test_it_prints_in_any_encoding(show, monkeypatch, encoding, name):
    monkeypatch.setattr(sys, "stdout", stdout := io.TextIOWrapper(io.BytesIO(), encoding, write_through=True))
    assert [show(*arguments)[0] for arguments in (["lower_bound"], [], ["--help"])] == [0, 0, 0]
    assert name in stdout.buffer.getvalue().decode(encoding)


def test_a_users_op_with_a_plot(show, tmp_path):
    (tmp_path / "roots.py").write_text(
        "import gradsmith as gs\n@gs.op\n"
        'def root(x, *, k):\n    "[red]stays[/red]"\n    return k * gs.sqrt(x)\n'
    )
    code, text = show("roots.py:root", "--plot", "root.png")
    assert code == 0
    assert "root(x, k=1)" in text
    assert "[red]stays[/red]" in text
    assert (tmp_path / "root.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mishh"], "Did you mean `mish`"),
        (["math:exp"], "needs a gradsmith op"),
        (["missing.py:op"], "missing.py"),
        (["--plot", "a.png"], "needs an op"),
        (["mish", "--plot", "a.txt"], "End the name in"),
        (["mish", "--plot", "nowhere/a.png"], "Cannot write"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(show, tmp_path, arguments, message):
    code, text = show(*arguments)
    assert (code, list(tmp_path.iterdir())) == (2, [])
    assert message in text


def test_an_op_that_raises_is_named_with_its_line(show, tmp_path):
    (tmp_path / "modes.py").write_text("import gradsmith as gs\nf = gs.op(lambda x, *, mode: {'a': x}[mode])")
    code, text = show("modes.py:f")
    assert (code, "raises KeyError at modes.py:2" in text) == (2, True)
