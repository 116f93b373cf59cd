"""The cache of compiled libraries, with a real compiler and a source that takes it no time."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gradsmith.kernels.native import build

ARGUMENTS = ["-shared", "-fPIC"]


@pytest.fixture
def source(tmp_path, monkeypatch):
    """The compiler logs each run. While the file `stall` exists, it writes half a library and hangs."""
    compiler = tmp_path / "compiler"
    compiler.write_text(
        f"#!/bin/sh\ncd '{tmp_path}'\necho run >> log\n"
        'if [ -e stall ]; then for last; do :; done; echo half > "$last"; touch stalled; exec sleep 60; fi\n'
        'exec c++ "$@"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    path = tmp_path / "answer.cc"
    path.write_text('extern "C" int answer() { return 42; }')
    return path


def answer(source):
    with build.library(source, ARGUMENTS, "") as path:
        return ctypes.CDLL(str(path)).answer()


def builds(source):
    return len(source.with_name("log").read_text().split())


def test_concurrent_callers_share_one_build(source):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, [source] * 4)) == [42] * 4
    assert builds(source) == 1


def test_a_changed_source_is_built_again(source):
    answer(source)
    source.write_text('extern "C" int answer() { return 7; }')
    assert answer(source) == 7


def test_a_killed_build_leaves_neither_a_lock_nor_half_a_library(source):
    source.with_name("stall").touch()
    code = (
        "import pathlib, sys; from gradsmith.kernels.native import build\n"
        f"build.library(pathlib.Path(sys.argv[1]), {ARGUMENTS}, '').__enter__()"
    )
    with subprocess.Popen([sys.executable, "-c", code, source], start_new_session=True) as builder:
        while not source.with_name("stalled").exists() and builder.poll() is None:
            time.sleep(0.02)
        os.killpg(builder.pid, signal.SIGKILL)
    source.with_name("stall").unlink()
    assert answer(source) == 42
    assert builds(source) == 2
    assert not list(source.parent.rglob("unfinished-*"))


def test_a_truncated_library_is_built_again(source):
    with build.library(source, ARGUMENTS, "") as path:
        start = path.read_bytes()[:1000]
    path.unlink()  # This process has the whole one mapped.
    path.write_bytes(start)
    assert answer(source) == 42
    assert builds(source) == 2


def test_a_library_that_links_and_cannot_load_is_not_kept(source, monkeypatch):
    source.write_text('extern "C" int absent(); extern "C" int answer() { return CHOICE; }')
    monkeypatch.setenv("CXX", "c++ -DCHOICE=absent()")
    with pytest.raises(build.BuildFailed, match=r"cannot be loaded.*absent"):
        answer(source)
    assert not list(source.parent.rglob("*.so"))
    monkeypatch.setenv("CXX", "c++ -DCHOICE=42")
    assert answer(source) == 42


def test_a_cached_library_that_no_longer_loads_is_built_again(source):
    with build.library(source, ARGUMENTS, "") as path:
        path.unlink()
    content = b"intact, and no library"
    path.with_stem(build._digest(content)).write_bytes(content)
    assert answer(source) == 42
    assert builds(source) == 2


def test_only_its_owner_can_enter_the_cache(source):
    cache = source.with_name("cache") / "gradsmith"
    cache.mkdir(parents=True)
    cache.chmod(0o777)
    with build.library(source, ARGUMENTS, "") as path:
        assert [folder.stat().st_mode & 0o777 for folder in (path.parent, cache)] == [0o700, 0o700]


def test_another_user_s_library_is_not_loaded(source, monkeypatch):
    with build.library(source, ARGUMENTS, "") as cached:
        assert build._usable(cached.parent) == cached
    # Only root can give a file away, so here the user changes instead.
    monkeypatch.setattr(os, "geteuid", lambda: cached.stat().st_uid + 1)
    assert build._usable(cached.parent) is None
    with build.library(source, ARGUMENTS, "") as path:
        assert not path.is_relative_to(source.with_name("cache"))
        assert ctypes.CDLL(str(path)).answer() == 42


def test_a_cache_that_cannot_be_written_is_done_without(source):
    source.with_name("cache").write_text("a file, where a folder should be")
    assert answer(source) == 42


def test_a_cached_library_needs_no_compiler(source, monkeypatch):
    answer(source)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert answer(source) == 42


def test_a_failed_build_gives_the_compiler_s_error(source):
    source.write_text("#error out of order")
    with pytest.raises(build.BuildFailed, match="out of order"):
        answer(source)
