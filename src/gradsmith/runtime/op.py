"""`gs.op` and `gs.scan`: the objects that users call."""

import functools
import importlib
import pickle
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, NoReturn, ParamSpec, TypeVar, overload

from gradsmith.errors import GradsmithError, warn
from gradsmith.language.definition import Definition
from gradsmith.language.scans import AXIS, ScanDefinition
from gradsmith.runtime.dispatch import entry_of, load, receiver

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Parameters = ParamSpec("Parameters")
RuleFunction = TypeVar("RuleFunction", bound=Callable[..., Any])


class _Unpicklable(GradsmithError, pickle.PicklingError):
    pass


class Op(Generic[Parameters]):
    """An operator with its gradient. Call it with tensors of any supported framework."""

    # Keras files hold this name.
    __module__ = "gradsmith"
    __name__: str
    __qualname__: str

    def __init__(self, function: Callable[Parameters, Any], *, widen: bool = False):
        self._definition = Definition(function, self, widens=widen)
        self.__name__ = self.__qualname__ = self._definition.name
        functools.update_wrapper(self, function, updated=())

    @overload
    def __call__(self, /, *inputs: Parameters.args, **options: Parameters.kwargs) -> Any: ...

    @overload
    def __call__(self, /, *inputs: Any, key: Any, **options: Any) -> Any: ...

    def __call__(self, /, *inputs: Any, **options: Any) -> Any:
        return receiver(inputs, options).apply(self._definition, inputs, options)

    def grad(self, rule: RuleFunction) -> RuleFunction:
        """Attaches `rule(dy, *inputs, **options)`, which returns one gradient, or None, for each input."""
        self._definition.attach(rule)
        return rule

    def with_grad(self, rule: Callable[..., Any]) -> "Op[Parameters]":
        """A copy of this op with another rule."""
        copy = self._without_rule()
        copy.grad(rule)
        # The copy will be pickled by the name that it gets where it is made.
        module = sys._getframe(1).f_globals.get("__name__", "__main__")
        copy.__module__ = getattr(copy, "step", copy).__module__ = module
        return copy

    def _without_rule(self) -> "Op[Parameters]":
        return Op(self._definition.function, widen=self._definition.widens)

    def vjp(self, dy: Any, /, *inputs: Any, **options: Any) -> tuple[Any, ...]:
        """The gradient of each input for the upstream gradient `dy`, or None where there is none.

        For an op that returns a tuple, `dy` is one too, with None for a result that is not used.
        """
        dys = dy if isinstance(dy, (tuple, list)) else (dy,)
        return receiver((*inputs, *dys), options).vjp(self._definition, dy, inputs, options)

    def explain(self, /, *inputs: Any, **options: Any) -> str:
        """Both formulas, what is saved for backward, and which path this call takes and why."""
        return receiver(inputs, options).explain(self._definition, inputs, options)

    def plot(self, /, **options: Any) -> "Figure":
        """A Matplotlib figure of the value and the gradients along the first input, with the formulas.

        Keywords give numbers to the options and the other inputs. One that has no default is shown at 1.
        """
        # By name, because the tools are built on ops.
        figure: Figure = importlib.import_module("gradsmith.tools.plot.plotting").plot(
            self._definition, options
        )
        return figure

    def get_config(self) -> dict[str, str]:
        """Keras calls this to save an op that is an `activation=`."""
        load("keras", "saving")  # It registers this class with Keras.
        try:
            return {"op": f"{self.__module__}:{self.__reduce__()}"}
        except _Unpicklable:
            # Keras has opened the file by now, so an error would destroy the model that it held.
            name = f"{self.__module__}:{self._definition.key}"
            warn(
                f"`{self.__name__}` has no import name in `{self.__module__}`, so another process can load "
                f"this model only with `custom_objects={{{name!r}: op}}`.\n"
                f"Define the op, or assign it to a name, at the top level of that module."
            )
            return {"op": name}

    @property
    def __ms_class__(self) -> bool:
        """The flag that makes MindSpore's compiler parse an object's methods.

        Reading it gives the op methods that this compiler can parse.
        """
        if "mindspore" not in sys.modules:
            raise AttributeError("__ms_class__")
        entry_of("mindspore").prepare(self._definition)
        return True

    @property
    def __code__(self) -> Any:
        """The function's code object, which `ms.grad(op)` reads in MindSpore 2.10."""
        return self._definition.function.__code__

    def __prepare_scriptable__(self) -> NoReturn:
        raise GradsmithError(
            f"`torch.jit.script` cannot compile `{self.__name__}`: TorchScript has no custom gradients.\n"
            f"Use `torch.compile`, `torch.export` or `torch.jit.trace`."
        )

    def __repr__(self) -> str:
        return f"<gradsmith op {self.__name__}({self._definition.signature})>"

    def __copy__(self) -> "Op[Parameters]":
        return self

    def __deepcopy__(self, memo: object) -> "Op[Parameters]":
        return self

    def __reduce__(self) -> str:
        module: Any = sys.modules.get(self.__module__)
        members: dict[str, Any] = getattr(module, "__dict__", {})
        names = [name for name, value in members.items() if value is self]
        names += [f"{name}.step" for name, one in members.items() if type(one) is ScanOp and one.step is self]
        found = functools.reduce(
            lambda owner, name: getattr(owner, name, None), self.__qualname__.split("."), module
        )
        if found is self:
            return str(self.__qualname__)
        if names:
            return next((name for name in names if not name.startswith("_")), names[0])
        raise _Unpicklable(
            f"`{self.__name__}` cannot be pickled: ops pickle by their import name, and it has none in "
            f"`{self.__module__}`.\nDefine it, or assign it to a name, at the top level of that module."
        )


class ScanOp(Op[...]):
    """A step, run along a time axis. `step` is one step by itself, as an ordinary op."""

    def __init__(self, function: Callable[..., Any], axis: int):
        super().__init__(function)
        self.step: Op[...] = Op(function)
        self.step.__qualname__ += ".step"
        self._definition = ScanDefinition(self.step._definition, self, axis)

    def _without_rule(self) -> "ScanOp":
        return ScanOp(self._definition.function, self._definition.signature.defaults[AXIS])


@overload
def op(function: Callable[Parameters, Any], *, widen: bool = False) -> Op[Parameters]: ...


@overload
def op(*, widen: bool = False) -> Callable[[Callable[Parameters, Any]], Op[Parameters]]: ...


def op(function: Any = None, *, widen: bool = False) -> Any:
    """Makes an op of a function. Positional parameters are its inputs, and keyword-only ones its options.

    With `@gs.op(widen=True)`, results stay in the dtype of the arithmetic, even for half-precision inputs.
    """
    if function is None:
        return functools.partial(op, widen=widen)
    made: Op[...] = Op(function, widen=bool(widen))
    if states := made._definition.signature.states:
        raise GradsmithError(
            f"`{made.__name__}` has the state `{states[0]}`, which `gs.op` would not carry from step to "
            f"step.\nDecorate it with `@gs.scan`. Its `.step` is the op for a single step."
        )
    return made


@overload
def scan(function: Callable[..., Any], *, axis: int = 0) -> ScanOp: ...


@overload
def scan(*, axis: int = 0) -> Callable[[Callable[..., Any]], ScanOp]: ...


def scan(function: Any = None, *, axis: int = 0) -> Any:
    """Makes an op that runs a function once for each index of a time axis.

    A parameter whose default is a `gs.State` is carried from step to step. The function returns its results,
    and then the next value of each state. The op also takes the options `axis` and `return_state`.
    """
    return functools.partial(scan, axis=axis) if function is None else ScanOp(function, axis)


def definition_of(op: object, user: str) -> Definition:
    """The definition of an op. For anything else it raises an error, in which `user` names the caller."""
    if not isinstance(op, Op):
        raise GradsmithError(
            f"{user} needs a gradsmith op, and got a `{type(op).__name__}`.\n"
            f"Pass the op itself, such as `gs.ops.sign_ste`, or decorate your function with `@gs.op`."
        )
    return op._definition
