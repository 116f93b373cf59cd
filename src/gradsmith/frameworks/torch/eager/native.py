"""The native part: `node.cc`, compiled for this torch and this Python. Only `gradsmith build` compiles it."""

import importlib.machinery
import importlib.util
import os
import platform
import sys
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from gradsmith.errors import GradsmithError
from gradsmith.kernels.native import build
from gradsmith.language.config import BLOCKS_WITHOUT_KERNELS

_NAME = "gradsmith_node"
_CAN_BE_BUILT = os.name == "posix"


def status() -> str:
    """Which autograd node is in use, in words for `explain` and `doctor`."""
    if MODULE is not None:
        return "the native autograd node"
    advice = " (`gradsmith build` compiles a native one, which makes small calls cheaper)"
    return f"a Python autograd node{advice if _CAN_BE_BUILT else ''}"


def compiled() -> Path:
    """The library in the cache. If it is not there, this compiles it first."""
    meanwhile = "Ops give the same answers without it."
    if not _CAN_BE_BUILT:
        raise GradsmithError(f"The native part cannot be built on {platform.system()}.\n{meanwhile}")
    try:
        return build.into_cache(*recipe())
    except (build.NoCompiler, build.BuildFailed) as error:
        raise GradsmithError(
            f"The native part was not built: {error}.\nIt needs Python's headers and a C++20 compiler, which "
            f"CXX may name. {meanwhile}"
        ) from None
    except (OSError, RuntimeError) as error:
        raise GradsmithError(
            f"The native part has no place in the cache: {error}.\nSet XDG_CACHE_HOME to a folder of your "
            f"own. {meanwhile}"
        ) from None


def recipe() -> tuple[Path, list[str], str]:
    """The source, the compiler's arguments, and all else that one build is good for."""
    home = Path(torch.__file__).resolve().parent
    arguments = [
        *("-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *("-isystem", str(home / "include"), "-isystem", sysconfig.get_path("include")),
        *(f"-L{home / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"),
        *(("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()),
    ]
    built_for = torch.__version__, torch.version.git_version, importlib.machinery.EXTENSION_SUFFIXES[0]
    return Path(__file__).with_name("node.cc"), arguments, repr(built_for)


def load(path: Path | None) -> Any:
    """The library as a module, or None."""
    if path is None:
        return None
    loader = importlib.machinery.ExtensionFileLoader(_NAME, str(path))
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(_NAME, loader, origin=str(path)))
    module.connect(_relay, BLOCKS_WITHOUT_KERNELS)
    return module


def _relay(function: Callable[[Sequence[Any]], Any], values: Sequence[Any]) -> Any:
    """Makes the node's calls into Python. Backward may run while Dynamo is looking for frames to compile."""
    if is_dynamo_compiling():
        from gradsmith.frameworks.torch.compiled import uncompiled

        return uncompiled(function, values)
    return function(values)


MODULE = load(build.cached(*recipe()))
