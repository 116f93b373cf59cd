"""The primitive through which Python code decides what a graph holds, while MindSpore compiles it."""

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, Protocol

import mindspore as ms
from mindspore import Tensor, ops

from gradsmith.frameworks.mindspore.graph import forward_mode
from gradsmith.frameworks.mindspore.scratch import unique_name
from gradsmith.frameworks.mindspore.tensors import Symbol, name_of


class Specialised(Protocol):
    """A layer, or a method of an op. `inputs` and `options` are the tuple and the dict of one call of it."""

    def eager(self, inputs: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
        """The call's result, in PyNative mode."""

    def compiled(self, inputs: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
        """A function of `(inputs, options)` for a graph to parse. Here they hold constants and symbols."""


# A graph can hold a string, but not an object.
_TARGETS: "weakref.WeakValueDictionary[str, Specialised]" = weakref.WeakValueDictionary()


def register(target: Specialised) -> str:
    key = unique_name()
    _TARGETS[key] = target
    return key


class _Specialise(ops.PrimitiveWithInfer):  # type: ignore[misc]
    """Like an `ms.constexpr` function, but it sees the shapes and dtypes of what is not constant."""

    def __init__(self) -> None:
        super().__init__("gradsmith_specialise")
        self.set_const_prim(True)
        self.add_prim_attr("constexpr_prim", True)
        self.add_prim_attr("forbid_reuse_result", True)

    def __call__(self, key: str, inputs: Any, options: Any) -> Callable[..., Any]:
        return _TARGETS[key].eager

    def __infer__(self, key: Any, inputs: Any, options: Any) -> dict[str, Any]:
        positional = [
            _operand(f"inputs[{index}]", value, dtype)
            for index, (value, dtype) in enumerate(zip(inputs["value"], inputs["dtype"], strict=True))
        ]
        named = {
            name: _operand(f"options[{name!r}]", value, dtype)
            for (name, value), dtype in zip(options["value"].items(), options["dtype"], strict=True)
        }
        function = _TARGETS[key["value"]].compiled(tuple(positional), named)
        return {"dtype": None, "shape": None, "value": function}


specialise = _Specialise()


def _operand(expression: str, value: Any, dtype: Any) -> Any:
    if isinstance(value, tuple) and isinstance(dtype, tuple | list):  # the `dy` of an op with several results
        return tuple(
            _operand(f"{expression}[{i}]", *pair) for i, pair in enumerate(zip(value, dtype, strict=True))
        )
    if isinstance(value, Tensor):
        return Symbol(expression, value.shape, name_of(value.dtype))
    if value is None and dtype in ms.common.dtype.number_type:
        return Symbol(f"ops.scalar_to_tensor({expression}, ms.float64)")
    return value


def exported() -> Any:
    """The Cell or function that is being exported, or None."""
    return next((frame.f_locals["net"] for frame in _callers() if frame.f_code.co_name == "export"), None)


def is_forward_mode() -> bool:
    """Whether the graph is one that `jvp`, `jacfwd` or `linearize` asked for from Python."""
    # Each makes a function of its own, and `ms.jit` compiles that. The last two have returned by then.
    compiled = (
        frame.f_locals.get("func") for frame in _callers() if frame.f_code.co_name == "staging_specialize"
    )
    return any(
        str(getattr(function, "__module__", "")).startswith("mindspore.")
        and getattr(function, "__qualname__", "").partition(".")[0] in forward_mode.TRANSFORMS
        for function in compiled
    )


def may_hold_forward_mode() -> bool:
    """Whether the function or Cell that is being compiled calls a forward-mode transform itself."""
    places = {"staging_specialize": "func", "compile": "self"}
    found = (
        frame.f_locals.get(places[frame.f_code.co_name])
        for frame in _callers()
        if frame.f_code.co_name in places
    )
    return any(map(forward_mode.is_mentioned, found))


def _callers() -> Iterator[FrameType]:
    """MindSpore's own frames. It has no flag for why it compiles, and may do so on another thread."""
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame is not None:
            if frame.f_globals.get("__name__", "").startswith("mindspore."):
                yield frame
            frame = frame.f_back
