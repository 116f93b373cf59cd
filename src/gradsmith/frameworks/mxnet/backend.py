"""The back end for MXNet's NDArrays and Symbols. It chooses between the extension and the portable path."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import mxnet as mx

from gradsmith.compiler.graph import Graph, Scan
from gradsmith.compiler.plan import Plan
from gradsmith.errors import GradsmithError
from gradsmith.frameworks.mxnet import portable, tensors
from gradsmith.frameworks.mxnet.extension import library, scripts, steps
from gradsmith.frameworks.mxnet.form import Axis
from gradsmith.frameworks.mxnet.tensors import TENSOR, Request
from gradsmith.language.definition import Definition
from gradsmith.runtime import layers, operands
from gradsmith.runtime.call import Call
from gradsmith.runtime.entry import Arguments, Entry, Keywords

_NOTHING = Graph("nothing", (), ())


class _Path(NamedTuple):
    is_extension: bool
    why_no_kernel: str | None


class _MXNet(Entry):
    """The back end. A call's `extra` is its `Request`.

    `vjp` always takes the portable path, so that its gradients can be differentiated too.
    """

    name = "mxnet"
    portable = portable.PORTABLE

    def apply(self, definition: Definition, args: Arguments, kwargs: Keywords) -> Any:
        return self.run(tensors.request(definition, args, kwargs))

    def run(self, request: Request) -> Any:
        if request.program.timing or not _path(request).is_extension:
            with _on_device(request):
                return self.result(self._checked(request))
        if any(0 < abs(number) <= operands.LARGEST_LOST for number in request.numbers):
            result = request.form.dtypes(request.dtype_names()).result
            operands.warn_if_lost(request.program, request.values, result)
        apply = library.on_symbols if request.is_symbolic else library.on_arrays
        results = apply(request.form, request.tensors, request.numbers)
        if not request.program.is_tuple:
            return request.styled(results)
        count = len(request.program.graph.outputs)
        return tuple(request.styled(results[index] if count > 1 else results) for index in range(count))

    def vjp(self, definition: Definition, dy: Any, args: Arguments, kwargs: Keywords) -> tuple[Any, ...]:
        request = tensors.request(definition, args, kwargs)
        if not request.tensors:
            return (None,) * request.program.arity
        if request.is_symbolic and (len(request.form.wanted) > 1 or request.reduces):
            raise _needs_shapes(request, "vjp")
        with _on_device(request):
            return super().vjp(definition, dy, args, kwargs)

    def bind(self, definition: Definition, args: Arguments, kwargs: Keywords) -> Call:
        return self._checked(tensors.request(definition, args, kwargs))

    def _checked(self, request: Request) -> Call:
        if request.is_symbolic and request.program.timing:
            raise GradsmithError(
                f"The scan `{request.program.name}` needs its inputs' shapes, and Symbols have none.\n"
                f"Call it on NDArrays, in a block that is not hybridized, or call its `.step` in "
                f"`F.contrib.foreach`."
            )
        request.form.dtypes(request.dtype_names())  # It refuses what MXNet has no arithmetic for.
        return self.check(request.program, portable.reshaped(request))._replace(extra=request)

    def graph_inputs(self, call: Call) -> list[Any]:
        operands.warn_if_lost(call.program, call.values, call.dtypes.result)
        call = call._replace(values=portable.converted(call))
        return [*call.values, *self.noise(call)]

    def forward(self, call: Call, values: Sequence[Any]) -> Sequence[Any]:
        if not isinstance(scan := call.program.graph, Scan):
            return portable.call(call, values)
        # MXNet has no hook for a whole loop, so it records each step as an op, in the compute dtype.
        form, signature = call.extra.form, call.extra.form.definition.step.signature
        fixed = {name: one[1] for name, one in zip(signature.options, form.fixed, strict=False) if one}

        def step(graph: Graph, given: list[Any]) -> Any:
            return self.apply(
                form.definition.step, (), {**fixed, **dict(zip(form.names, given, strict=False))}
            )

        results = portable.stepped(scan, values, call.dtypes.compute, step)
        return [*map(self.portable.round_to, results, call.task.result_dtypes)]

    def returned(self, call: Call, tensor: Any) -> Any:
        return call.extra.styled(tensor)

    def tensor(self, value: Any) -> Any:
        return tensors.classic(value) if isinstance(value, TENSOR) else None

    def dtype_of(self, tensor: Any) -> str:
        return tensors.dtype_name(tensor)

    def shape_of(self, value: Any) -> Any:
        """A Symbol has no shape, and counts as a vector."""
        return (1,) if isinstance(value, mx.sym.Symbol) else super().shape_of(value)

    def noise(self, call: Call) -> list[Any]:
        return portable.noise(call)

    def upstream(self, call: Call, dy: Any) -> Any:
        if isinstance(dy, TENSOR) and isinstance(dy, mx.sym.Symbol) != (
            call.extra is not None and call.extra.is_symbolic
        ):
            raise ValueError
        if operands.broadcast([self.shape_of(dy), call.shape]) != call.shape:
            raise ValueError
        return portable.upstream(call, dy)

    def plan(self, call: Call) -> Plan:
        request = call.extra
        if request.is_symbolic:
            raise _needs_shapes(request, "explain")
        if call.program.timing:
            return super().plan(call)
        shapes = [array.shape for array in request.tensors]
        return scripts.route_of(request.form, request.program, shapes, request.dtype_names()).plan

    def path(self, call: Call) -> str:
        return (
            "a loop over `.step`, because MXNet has no hook for a whole scan"
            if call.program.timing
            else _described(_path(call.extra))
        )


ENTRY = _MXNet()


def run_in_mode(
    definition: Definition,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    axes: tuple[tuple[str, Axis], ...],
    *,
    is_symbolic: bool,
) -> Any:
    """A call as a layer makes it: `axes` line tensors up with the data, and `training` follows the mode."""
    has_mode = layers.MODE in definition.signature.options
    if has_mode:
        kwargs = {**kwargs, layers.MODE: not is_symbolic and mx.autograd.is_training()}
    return ENTRY.run(tensors.request(definition, args, kwargs, axes, follows_mode=has_mode and is_symbolic))


def _on_device(request: Request) -> Any:
    """The request's Context, copied: in MXNet 1.9.1, one that is entered twice stays current for good."""
    return mx.Context(request.context)


def _path(request: Request) -> _Path:
    # The kernels of a reduction depend on shapes, so the extension chooses for each of those.
    graph = _NOTHING if request.reduces else request.program.graph
    reason = steps.why_no_kernel(graph, request.form.kernels)
    if reason is not None and portable.obstacle(request) is None:
        return _Path(False, reason)
    missing = (
        library.unavailable()
        if tensors.is_cpu(request.context)
        else f"there are no kernels for {request.context}"
    )
    if missing is None:
        return _Path(True, reason)
    if (cause := portable.obstacle(request)) is not None:
        raise GradsmithError(
            f"{cause}, so MXNet's built-in operators cannot express "
            f"it, and {missing}.\nRun it on the CPU with a C++ compiler installed, or give it a linear rule "
            f"with `with_grad`. For prediction alone, call it on NDArrays outside `autograd.record()`."
        )
    return _Path(False, missing)


def _described(path: _Path) -> str:
    if path.why_no_kernel is None:
        return "fused CPU kernels in gradsmith's extension, because the inputs are dense arrays on the CPU"
    if path.is_extension:
        return (
            f"NumPy in gradsmith's extension, because {path.why_no_kernel} and a rule is not linear in `dy`"
        )
    return (
        f"portable, because {path.why_no_kernel}. It saves each input's slope in place of the above. Under "
        f"`autograd.record()`, a rule that is not linear in `dy` needs gradsmith's extension"
    )


def _needs_shapes(request: Request, method: str) -> GradsmithError:
    return GradsmithError(
        f"`{request.program.name}.{method}` needs its inputs' shapes, and Symbols have none.\n"
        f"Call it on NDArrays."
    )
