"""`gradsmith build`, and what ops do when there is no native part that they can trust."""

import shutil

import pytest
import torch
from typer.testing import CliRunner

import gradsmith as gs
from gradsmith import cli
from gradsmith.frameworks.torch.eager import native
from gradsmith.kernels.native import build
from gradsmith.tools.doctor import building
from tests.frameworks.torch import nodes
from tests.processes import run_python


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "gradsmith"


@pytest.fixture
def library(cache):
    built = nodes.library()
    return shutil.copytree(built.parent, cache / built.parent.name) / built.name


def test_a_build_tells_its_stages_and_where_the_library_is(library):
    result = CliRunner().invoke(cli._app(), ["build"])
    assert result.exit_code == 0
    assert all(text in result.output for text in ("Compiling", "Testing", str(library)))
    assert build.cached(*native.recipe()) == library


@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-compiler", r"no C\+\+ compiler was found"), ("false", "`false` failed")]
)
def test_without_a_working_compiler_the_error_says_so(compiler, cause, cache, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(gs.GradsmithError, match=f"(?s){cause}.*same answers without it"):
        building.build(print)
    assert build.cached(*native.recipe()) is None


def test_a_cache_that_cannot_be_written_is_named(cache):
    cache.write_text("a file")
    with pytest.raises(gs.GradsmithError, match=r"(?s)no place in the cache.*XDG_CACHE_HOME"):
        building.build(print)
    assert build.cached(*native.recipe()) is None


def test_a_library_that_crashes_is_removed(cache, tmp_path, monkeypatch):
    source, compiler = tmp_path / "crash.cc", tmp_path / "compiler"
    source.write_text('extern "C" void PyInit_gradsmith_node() { __builtin_trap(); }')
    compiler.write_text(f'#!/bin/sh\nfor last; do :; done\nexec c++ -shared -fPIC "{source}" -o "$last"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    with pytest.raises(gs.GradsmithError, match="failed its test, and has been removed"):
        building.build(print)
    assert list(cache.glob("*/*.so")) == []


def test_a_build_serves_one_release_of_torch(library, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    assert build.cached(*native.recipe()) is None


def test_with_a_damaged_library_a_call_takes_python_and_starts_no_compiler(library, tmp_path):
    library.write_bytes(library.read_bytes()[:5000])
    code = """
        import torch, gradsmith as gs
        x = torch.tensor([-2, 0.5], requires_grad=True)
        gs.ops.sign_ste(x).sum().backward()
        print(x.grad.tolist(), gs.ops.sign_ste.explain(x))
        """
    printed = run_python(code, env={"CXX": f"sh -c 'touch {tmp_path}/started'"})
    assert printed.startswith("[0.0, 1.0]")
    assert "a Python autograd node (`gradsmith build`" in printed
    assert not (tmp_path / "started").exists()
