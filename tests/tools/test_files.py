"""What saving does to the destination, for everything that saves."""

import os
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gradsmith as gs
from gradsmith.cli import main
from gradsmith.tools import files


def command(*words):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["gradsmith", *map(str, words)])
        with pytest.raises(SystemExit) as raised:
            main()
    assert raised.value.code == 0


def report(path):
    with gs.watch(model := torch.nn.Linear(2, 2)) as run:
        model(torch.ones(2)).sum().backward()
    run.save(path)


# A file's name -> what saves it, and something that it then holds.
SAVERS = {
    "report.json": (report, b'"findings"'),
    "model.recording": (lambda path: gs.record(torch.nn.Linear(2, 2), torch.ones(2)).save(path), b"manifest"),
    "plot.svg": (lambda path: command("show", "mish", "--plot", path), b"</svg>"),
    "op.py": (
        lambda path: command("port", "gradsmith.ops:rbf", "--to", "jax", "--force", "-o", path),
        b"def",
    ),
}


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("name", SAVERS)
def test_a_new_file_has_the_usual_mode_and_an_old_one_keeps_its_own(tmp_path, name):
    (save, content), path = SAVERS[name], tmp_path / name
    (usual := tmp_path / "usual").touch()
    save(path)
    assert mode_of(path) == mode_of(usual)
    for mode in (0o600, 0o775):
        path.write_text("old")
        path.chmod(mode)
        save(path)
        assert mode_of(path) == mode
        assert content in path.read_bytes()


@pytest.mark.parametrize("name", SAVERS)
def test_a_fifo_is_written_to(tmp_path, name):
    (save, content), path = SAVERS[name], tmp_path / name
    os.mkfifo(path)
    # While this end is open the reader cannot block for good, even if the FIFO is replaced.
    with ThreadPoolExecutor(1) as pool:
        with open(path, "rb+", buffering=0):
            reader = path.open("rb")
            received = pool.submit(reader.read)
            save(path)
        with reader:
            assert content in received.result()
    assert path.is_fifo()


def test_the_new_content_of_a_private_file_is_never_readable_by_others(tmp_path):
    (path := tmp_path / "private").touch(0o600)
    with files.replacing(path) as temporary:
        assert mode_of(temporary) == 0o600


def test_the_whole_content_is_synced_before_the_rename(tmp_path, monkeypatch):
    (path := tmp_path / "file").write_text("old")
    seen = []
    monkeypatch.setattr(os, "fsync", lambda file: seen.append((os.fstat(file).st_size, path.read_text())))
    files.write_text(path, "longer")
    assert (seen, path.read_text()) == ([(6, "old")], "longer")
