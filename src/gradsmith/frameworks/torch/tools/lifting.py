"""A tracer that runs torch code on real tensors, and keeps beside each the formula of one of its elements.

Formulas go with storages, so that a write in place shows through every alias. An operator that has no
formula spoils its result, which matters only if that reaches the value, a gradient or a branch.
"""

import math
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, final

import torch
from torch import Tensor

from gradsmith import adapters
from gradsmith.adapters.checking import Forward, Seen
from gradsmith.adapters.lifting import SCALAR_FIX, Branches, BranchTrace, Inexpressible
from gradsmith.adapters.undo import Undo
from gradsmith.compiler.graph import Node, apply, const
from gradsmith.compiler.simplify import simplify
from gradsmith.frameworks.torch import private_tools
from gradsmith.frameworks.torch.tools import checking_graph
from gradsmith.frameworks.torch.tools import lifting_table as table
from gradsmith.frameworks.torch.tools.lifting_math import tensors_in_math

with private_tools.imports_for("`gs.lift`"):
    from torch._decomp import decomposition_table
    from torch.utils._python_dispatch import TorchDispatchMode


class _Element(NamedTuple):
    """The formula of one element of a tensor."""

    node: Node
    # For `x[mask]`: the mask.
    mask: Node | None = None
    # For a gradient summed over broadcast axes, which gradsmith does itself: the error if it is misused.
    summed: Inexpressible | None = None


_Known = _Element | Inexpressible


@final
class Lifter(adapters.Lifter):
    """torch's `Lifter`."""

    def trace(
        self, call: Forward, tensors: Sequence[Tensor], wanted: Sequence[int], way: Branches
    ) -> BranchTrace:
        tracer = _Tracer(way)
        for tensor, node in zip(tensors, way.leaves, strict=True):
            tracer.write(tensor, _Element(table.condition(node) if tensor.dtype == torch.bool else node))
        at_first = [tracer.known(tensor) for tensor in tensors]
        sources = [tensors[position].requires_grad_() for position in wanted]
        with Undo() as undo:
            tensors_in_math(way.modules, undo)
            undo.enter_context(tracer)
            given = [one.clone() if type(one) is Tensor and one.requires_grad else one for one in tensors]
            (result,) = call(given)
            value = tracer.formula(result)
            changed = [i for i, one in enumerate(tensors) if tracer.known(one) is not at_first[i]]
            tracer.in_backward = True
            found: Sequence[Tensor | None] = [None] * len(sources)
            if result.requires_grad:
                dy = torch.ones_like(result, memory_format=torch.contiguous_format)
                tracer.write(dy, _Element(way.dy))
                checking_graph.audit([result], Seen(), undo)
                found = torch.autograd.grad(result, sources, dy, allow_unused=True)
        gradients = {i: tracer.formula(one) for i, one in zip(wanted, found, strict=True) if one is not None}
        shared = [error for size, error in tracer.draws if size != result.numel()]
        if refusals := [*tracer.unused.values(), *shared]:
            raise refusals[0]
        return BranchTrace(value, gradients, changed, tracer.shapes, tracer.doubts)


class _Tracer(TorchDispatchMode):
    """The dispatch mode that sees each operator, and works out the formula of its result."""

    def __init__(self, way: Branches):
        super().__init__()  # type: ignore[no-untyped-call]
        self.way = way
        self.in_backward = False
        # The operator that is being decomposed.
        self._outer = ""
        # Tensors are kept alive here, so that no key is used twice.
        self._storages: dict[int, tuple[Tensor, _Known]] = {}
        self._parts: dict[int, tuple[Tensor, Inexpressible]] = {}
        # Python numbers that stand for formulas, and the error to raise for each that never comes back.
        self._tokens: dict[float, Node] = {}
        self.unused: dict[float, Inexpressible] = {}
        # For each random draw: its size, and the error to raise if several elements share it.
        self.draws: list[tuple[int, Inexpressible]] = []
        self.shapes: dict[Node, tuple[int, ...]] = {}
        self.doubts: list[Inexpressible] = []

    def write(self, tensor: Tensor, known: _Known) -> None:
        part = self._parts.get(id(tensor))
        self._storages[tensor.untyped_storage()._cdata] = tensor, known if part is None else part[1]

    def formula(self, tensor: Tensor) -> Node:
        value = self._read(tensor)
        if value.mask is not None:
            raise Inexpressible("returns only the elements that a mask selects (`index`)")
        return table.number(value.node)

    def known(self, tensor: Tensor) -> _Known:
        found = self._parts.get(id(tensor)) or self._storages.get(tensor.untyped_storage()._cdata)
        return self._captured(tensor) if found is None else found[1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        name = name if name.endswith("__") else name.removesuffix("_")
        if name == "_local_scalar_dense":
            return self._number(func, args[0])
        if not _is_listed(name) and (result := self._decomposed(func, args, kwargs)) is not None:
            return result
        result = func(*args, **kwargs)
        options = {key: value for key, value in kwargs.items() if key != "out"}
        try:
            known: _Known = self._compute(name, args, options, result)
        except Inexpressible as error:
            known = error
        for tensor in _tensors_in(result):
            is_view = func.is_view or any(_is_alias(tensor, one) for one in _tensors_in(args))
            if not is_view or name == "lift_fresh":
                self.write(tensor, known)
            elif isinstance(known, Inexpressible):
                self._parts[id(tensor)] = tensor, known
        return result

    def _decomposed(self, func: Any, args: Any, kwargs: Any) -> Any:
        """An operator that torch can spell in simpler ones, such as `gelu` or `tanh_backward`."""
        name = func.overloadpacket.__name__
        is_elementwise = torch.Tag.pointwise in func.tags or _DECOMPOSED.match(name)
        # Inside a decomposition, even `to` and `true_divide` arrive whole.
        decomposition = decomposition_table.get(func, func.decompose) if is_elementwise else func.decompose
        outer, self._outer = self._outer, self._outer or name
        try:
            with self:
                result = decomposition(*args, **kwargs)
        finally:
            self._outer = outer
        return None if result is NotImplemented else result

    def _compute(self, name: str, args: Any, kwargs: Mapping[str, Any], result: Any) -> _Element:
        if not isinstance(result, Tensor) or result.is_complex():
            raise self._refusal(name, args)
        if name in table.CONSTANTS:
            return _Element(table.CONSTANTS[name])
        if name in table.FILLS:
            return self._cast(self._read(args[table.FILLS[name]]), result)
        if name in table.ALIASES or (name == "slice" and result.shape == args[0].shape):
            return self._cast(self._read(args[0]), result)
        if name in table.RESHAPES or (name == "as_strided" and _is_whole(result, args[0])):
            return self._reshaped(name, args[0], result)
        if name == "sum" and self.in_backward:
            return self._summed(self._read(args[0]))
        if name in ("index", "masked_select"):
            return self._read(args[0])._replace(mask=self._mask(name, args[0], args[1]))
        if name in ("index_put", "_index_put_impl"):
            return self._assigned(*args[:4])
        if name in table.RANDOM:
            self.draws.append((result.numel(), self._error(f"shares one draw of `{name}` among elements")))
            given = [self._read(one).node for one in args if isinstance(one, Tensor | float | int)]
            return self._cast(_Element(table.RANDOM[name](self.way.draw, *given)), result)
        is_logic = result.dtype == torch.bool and name in table.ON_BOOLS
        if not is_logic and name not in table.OPERATORS:
            raise self._refusal(name, args)
        return self._operator(name, args, kwargs, result, is_logic)

    def _operator(
        self, name: str, args: Any, kwargs: Mapping[str, Any], result: Tensor, is_logic: bool
    ) -> _Element:
        values: list[_Element] = []

        def node(given: Any) -> Any:
            if given is None or isinstance(given, str):
                return given
            values.append(value := self._read(given))
            if value.summed and result.numel() > given.numel():
                raise value.summed
            return table.condition(value.node) if is_logic else table.number(value.node)

        build = table.ON_BOOLS[name] if is_logic else table.OPERATORS[name]
        formula = build(*map(node, args), **{key: node(value) for key, value in kwargs.items()})
        mask = self._same_mask([value.mask for value in values])
        summed = next((one.summed for one in values if one.summed), None)
        return self._cast(_Element(formula, mask, summed), result)

    def _read(self, given: Any) -> _Element:
        if not isinstance(given, Tensor):
            self.unused.pop(given, None)
            number = given if isinstance(given, bool) else float(given)
            return _Element(self._tokens.get(given) or const(number))
        known = self.known(given)
        if isinstance(known, Inexpressible):
            raise known
        return known

    def _captured(self, tensor: Tensor) -> _Known:
        """A tensor from outside is a constant if it is one number."""
        if tensor.numel() == 1 and not tensor.requires_grad:
            return self._read(tensor.item())
        return self._error(
            "uses a tensor that is no argument, parameter or buffer, or that was computed outside torch",
            "Pass it as an argument, or register it on the module.",
        )

    def _cast(self, value: _Element, result: Tensor) -> _Element:
        node = value.node
        if result.is_floating_point() and result.element_size() < 4:
            raise self._error(f"rounds to `{result.dtype}`")
        if result.dtype == torch.bool:
            return value._replace(node=table.condition(node))
        is_whole = node.is_condition or result.is_floating_point()
        return value._replace(node=table.number(node) if is_whole else apply("trunc", node))

    def _reshaped(self, name: str, tensor: Tensor, result: Tensor) -> _Element:
        value = self._read(tensor)
        if result.dtype != tensor.dtype:
            raise self._error("reads the bits of a number (`view`)")
        if not self.in_backward and result.shape != tensor.shape:
            if len(value.node.leaves) == 1:
                self.shapes[next(iter(value.node.leaves))] = tuple(result.shape)
            self.doubts.append(self._error(f"changes the shape of a tensor (`{name}`)"))
        return value

    def _summed(self, value: _Element) -> _Element:
        error = self._error("sums over elements (`sum`), and not only to undo broadcasting")
        self.doubts.append(error)
        node = table.number(value.node)
        return _Element(
            node if value.mask is None else table.choose(value.mask, node, const(0.0)), None, error
        )

    def _mask(self, name: str, tensor: Tensor, indices: Any) -> Node:
        masks = _tensors_in(indices)
        if len(masks) != 1 or masks[0].dtype != torch.bool or masks[0].shape != tensor.shape:
            raise self._error(f"indexes a tensor (`{name}`), other than by a mask of its own shape")
        mask = self._read(masks[0])
        if mask.mask is not None:
            raise self._error(f"indexes by a mask what it has already indexed by one (`{name}`)")
        return mask.node

    def _assigned(self, tensor: Tensor, indices: Any, source: Tensor, accumulate: bool = False) -> _Element:
        mask, old, new = self._mask("index_put", tensor, indices), self._read(tensor), self._read(source)
        if new.summed:
            raise new.summed
        self._same_mask([mask, new.mask])
        node = table.number(old.node) + table.number(new.node) if accumulate else new.node
        return self._cast(_Element(table.choose(mask, node, old.node)), tensor)

    def _same_mask(self, masks: Sequence[Node | None]) -> Node | None:
        given = [mask for mask in masks if mask is not None]
        if len(set(simplify(given))) > 1:
            raise self._error("combines the elements that two different masks select (`index`)")
        return given[0] if given else None

    def _number(self, func: Any, tensor: Tensor) -> Any:
        """What `if`, `float()` and the parameters of torch that want a number ask for."""
        actual = func(tensor)
        fix = "Choose with `torch.where`, which works on each element."
        try:
            value = self._read(tensor)
        except Inexpressible as cause:
            raise self._error(
                f"branches on data, or takes a number from it: it {cause.action}", fix
            ) from None
        if not value.node.leaves:
            return actual
        if not value.node.leaves <= self.way.scalars:
            raise self._error("branches on data, or takes a number from it (`item`)", fix)
        if isinstance(actual, bool):
            return self.way.branch(value.node, actual)
        # A number that nothing else is likely to be, so that it is known when it comes back.
        token = actual + (abs(actual) + 1e-3) * 2.0**-40 * math.pi * (len(self._tokens) + 1)
        names = " and ".join(sorted(f"`{node.attr}`" for node in value.node.leaves))
        error = self._error(
            f"computes with {names} as a Python number (`float`, `int`, `range` or `item`)", SCALAR_FIX
        )
        self._tokens[token], self.unused[token] = value.node, error
        self.doubts.insert(0, error)
        return token

    def _refusal(self, name: str, args: Any) -> Inexpressible:
        """The error for an operator with no formula, unless one of its arguments already has an error."""
        for tensor in _tensors_in(args):
            self._read(tensor)
        return self._error(f"uses `{self._outer or name}`, which an op cannot do")

    def _error(self, action: str, fix: str | None = None) -> Inexpressible:
        return Inexpressible(action, fix, sys._getframe())


# Elementwise, though torch does not tag them so.
_DECOMPOSED = re.compile(
    "hard(swish|sigmoid|tanh|shrink)|softshrink|softplus|log_sigmoid|threshold|leaky_relu|[cg]?elu|silu|mish"
    "|_prelu_kernel|native_dropout|special_"
)


def _is_listed(name: str) -> bool:
    tables = (table.OPERATORS, table.ON_BOOLS, table.ALIASES, table.FILLS, table.CONSTANTS, table.RANDOM)
    return any(name in one for one in tables)


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for one in value for tensor in _tensors_in(one)]
    return [value] if isinstance(value, Tensor) else []


def _is_whole(view: Tensor, base: Tensor) -> bool:
    """Autograd undoes a write through a view with such a one."""
    return view.is_contiguous() and base.is_contiguous() and view.numel() == base.numel()


def _is_alias(first: Tensor, second: Tensor) -> bool:
    return first is not second and bool(first.untyped_storage()._cdata == second.untyped_storage()._cdata)
