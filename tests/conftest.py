"""Chooses what this environment tests. A framework that is chosen and missing is an error, never a skip."""

import functools
import gc
import importlib
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
from hypothesis import settings

import gradsmith.frameworks

TESTS = Path(__file__).parent
# From the folders themselves, so that a new framework cannot go untested.
FRAMEWORKS = sorted(
    path.parent.name for path in Path(gradsmith.frameworks.__file__).parent.glob("*/__init__.py")
)
# These need packages or hardware that `make test` lacks. They run only when named.
ON_REQUEST = ("peers", "gpu")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@functools.cache
def _use_one_mindspore_thread():
    """Its default pool spins, and with few cores makes each small operator take milliseconds."""
    sys.modules["mindspore"].device_context.cpu.op_tuning.threads_num(1)


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Hides what is alive from the collector, which takes a second to walk every framework."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    """Triton reports as leaked whatever is still hidden from the collector at exit."""
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _mindspore_recovers():
    """After an exception inside `ms.grad`, MindSpore would take the next test's gradients for nested ones."""
    if "mindspore" not in sys.modules:
        yield
        return
    _use_one_mindspore_thread()
    with importlib.import_module("gradsmith.frameworks.mindspore.tools.models").recovering():
        yield


@pytest.fixture(autouse=True)
def _backend_setting(request):
    backend = getattr(request.node, "callspec", None) and request.node.callspec.params.get("backend")
    with getattr(backend, "setting", nullcontext)():
        yield


def pytest_addoption(parser):
    parser.addoption(
        "--frameworks",
        type=lambda text: text.split(","),
        default=[*(name for name in FRAMEWORKS if name != "mxnet"), "triton", "native"],
        help="the frameworks that the conformance suite runs on (default: all but mxnet and cuda)",
    )


def pytest_ignore_collect(collection_path, config):
    """Paths that name MXNet belong to its environment, and all others but the conformance suite do not."""
    parts = collection_path.relative_to(TESTS).parts if collection_path.is_relative_to(TESTS) else ()
    if parts and parts[0] in ON_REQUEST:
        return True
    if not parts or parts[0] == "conformance" or collection_path.is_dir():
        return None
    names_mxnet = any("mxnet" in part for part in parts)
    return True if names_mxnet != ("mxnet" in config.getoption("frameworks")) else None


def pytest_generate_tests(metafunc):
    """Gives `backend` to the conformance suite, and with it each `dtype` that the back end has."""
    if "backend" not in metafunc.fixturenames or metafunc.definition.path.parent.name != "conformance":
        return
    needs = [name for marker in metafunc.definition.iter_markers("needs") for name in marker.args]
    backends = [
        backend
        for framework in metafunc.config.getoption("frameworks")
        for backend in importlib.import_module(f"tests.conformance.backends.{framework}").BACKENDS
        if all(getattr(backend, name) for name in needs)
    ]
    if "dtype" in metafunc.fixturenames:
        pairs = [
            pytest.param(one, dtype, id=f"{one.name}-{dtype}") for one in backends for dtype in one.dtypes
        ]
        metafunc.parametrize(("backend", "dtype"), pairs)
    else:
        metafunc.parametrize("backend", backends, ids=lambda backend: backend.name)


def pytest_collection_modifyitems(items):
    """Drops the conformance tests that none of the chosen back ends has the abilities for."""
    items[:] = [
        item for item in items if not (item.get_closest_marker("needs") and item.get_closest_marker("skip"))
    ]
