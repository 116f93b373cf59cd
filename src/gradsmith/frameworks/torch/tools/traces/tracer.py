"""A tracer that runs torch code on real tensors, and keeps beside each the formula of one of its elements.

Formulas go with storages, so that a write in place shows through every alias. An operator that has no
formula spoils its result, which matters only if that reaches the value, a gradient or a branch.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradsmith.adapters import axes
from gradsmith.adapters.lifting import SCALAR_FIX, Branches, Inexpressible
from gradsmith.compiler.formula import reduces
from gradsmith.compiler.graph import Node, apply, const, where
from gradsmith.compiler.simplify import simplify
from gradsmith.frameworks.torch import private_tools
from gradsmith.frameworks.torch.tools.traces import table
from gradsmith.frameworks.torch.tools.traces.elements import Element, Outlines, Reduction, error

with private_tools.imports_for("`gs.lift`"):
    from torch._decomp import decomposition_table
    from torch.utils._python_dispatch import TorchDispatchMode

Known = Element | Inexpressible
# Those that torch does not tag as elementwise, and whose decompositions we can follow.
_DECOMPOSED = re.compile(
    "hard(swish|sigmoid|tanh|shrink)|softshrink|softplus|log_sigmoid|threshold|leaky_relu|[cg]?elu|silu|mish"
    "|_prelu_kernel|native_dropout|special_|_(log_)?softmax|logsumexp|native_layer_norm|_fused_rms_norm"
)
# Their arguments have often been transposed, which would otherwise be given as the cause.
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv")
_TABLES = (table.OPERATORS, table.ON_BOOLS, table.ALIASES, table.FILLS, table.CONSTANTS, table.RANDOM)
_LISTED = frozenset().union(*_TABLES, table.EXPANDS, table.REDUCTIONS)


class Tracer(TorchDispatchMode):
    """The dispatch mode that sees each operator, and works out the formula of its result."""

    def __init__(self, way: Branches, unrounded: frozenset[torch.dtype]):
        super().__init__()  # type: ignore[no-untyped-call]
        self.way, self.outlines = way, Outlines(way.from_the_end)
        # The narrow dtypes to which results are not rounded, since an op computes in float32.
        self._unrounded = unrounded
        # The operator that is being decomposed.
        self._outer = ""
        # Tensors are kept alive here, so that no key is used twice.
        self._storages: dict[int, tuple[Tensor, Known]] = {}
        self._parts: dict[int, tuple[Tensor, Inexpressible]] = {}
        # By the storage of the positions that `max` or `min` gave: the operand, and each element's weight.
        self._positions: dict[int, tuple[Element, Node, Inexpressible]] = {}
        # Python numbers that stand for formulas, and the error to raise for each that never comes back.
        self._tokens: dict[float, Node] = {}
        self.unused: dict[float, Inexpressible] = {}
        # Numbers that stand for a reduction's length: for now, and within each of autograd's nodes.
        self.lengths: dict[float, Node] = {}
        self.lengths_by_node: dict[int, dict[float, Node]] = {}
        # For each random draw: its size, and the error to raise if several elements share it.
        self.draws: list[tuple[int, Inexpressible]] = []
        # `BranchTrace` describes these.
        self.doubts: list[Inexpressible] = []
        self.unseen: list[Inexpressible] = []
        self.ties: list[Inexpressible] = []
        self.numbers: list[tuple[float, Inexpressible]] = []
        self.operators = 0

    @property
    def in_backward(self) -> bool:
        return self.outlines.whole is not None

    def write(self, tensor: Tensor, known: Known) -> None:
        part = self._parts.get(id(tensor))
        self._storages[_storage_of(tensor)] = tensor, known if part is None else part[1]

    def written(self) -> Iterator[tuple[Tensor, Known]]:
        yield from self._storages.values()

    def known(self, tensor: Tensor) -> Known:
        found = self._parts.get(id(tensor)) or self._storages.get(_storage_of(tensor))
        return self._captured(tensor) if found is None else found[1]

    def read(self, given: Any, beside_mask: bool = False) -> Element:
        """The formula of a tensor or a number. It may be repeated `beside_mask`, once for each selected."""
        if not isinstance(given, Tensor):
            return Element(self._constant(given))
        known = self.known(given)
        if isinstance(known, Inexpressible):
            raise known
        if beside_mask and not any(given.stride()):
            return known
        if known.mask is None and known.outline is not None and given.numel() > math.prod(known.outline):
            # An expanded view.
            stored = tuple(n if step else 1 for n, step in zip(given.shape, given.stride(), strict=True))
            return self.outlines.combined(known.node, [(known, stored)], tuple(given.shape))
        return known

    def is_scalar(self, tensor: Tensor) -> bool:
        """Whether this is one number, whose formula reads the subject's scalars and nothing else."""
        known = self.element_of(tensor) if tensor.numel() == 1 and tensor.dtype != torch.bool else None
        return known is not None and frozenset() < known.node.leaves <= self.way.scalars

    def element_of(self, tensor: Tensor) -> Element | None:
        """The formula of the tensor's memory, if it has one. The tensor may be another thread's."""
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and torch._C._has_storage(tensor)
        known = self._storages.get(_storage_of(tensor), (None, None))[1] if is_plain else None
        return known if isinstance(known, Element) else None

    def note_unseen(self, refusal: Inexpressible) -> None:
        if self.way.is_literal:
            raise refusal
        self.unseen.append(refusal)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        name = name if name.endswith("__") else name.removesuffix("_")
        if name == "_local_scalar_dense":
            return self._number(func, args[0])
        self.operators += not (func.is_view or self._outer or self.in_backward)
        if name not in _LISTED and (result := self._decomposed(func, args, kwargs)) is not None:
            return result
        result = func(*args, **kwargs)
        results = _tensors_in(result)
        options = {key: value for key, value in kwargs.items() if key != "out"}
        try:
            if name in table.REDUCTIONS:
                named = dict(zip((one.name for one in func._schema.arguments[1:]), args[1:], strict=False))
                knowns = self._reduced(name, args[0], {**named, **options}, results)
            else:
                knowns = [self._compute(name, args, options, result)]
        except Inexpressible as refusal:
            if self.way.is_literal and not (self.in_backward or func.is_view):
                raise
            # `torch.equal` answers with a bool, and `nonzero` with a size.
            if isinstance(result, int | float) or torch.Tag.dynamic_output_shape in func.tags:
                self.note_unseen(refusal)
            knowns = [refusal] * len(results)
        for tensor, known in zip(results, knowns, strict=True):
            is_view = func.is_view or any(_is_alias(tensor, one) for one in _tensors_in(args))
            if not is_view or name == "lift_fresh":
                self.write(tensor, known)
            elif isinstance(known, Inexpressible):
                self._parts[id(tensor)] = tensor, known
        return result

    def _decomposed(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The result of an operator such as `gelu`, traced as simpler ones. None if torch has none."""
        name = func.overloadpacket.__name__
        is_followed = torch.Tag.pointwise in func.tags or _DECOMPOSED.match(name)
        # Inside a decomposition, even `to` and `true_divide` arrive whole.
        decomposition = decomposition_table.get(func, func.decompose) if is_followed else func.decompose
        outer, self._outer = self._outer, self._outer or name
        try:
            with self:
                result = decomposition(*args, **kwargs)
        finally:
            self._outer = outer
        return None if result is NotImplemented else result

    def _compute(self, name: str, args: Any, kwargs: Mapping[str, Any], result: Any) -> Element:
        if not isinstance(result, Tensor) or result.is_complex():
            raise self._refusal(name, args)
        if name in table.CONSTANTS:
            # If its shape then fits nowhere, whatever gave its model that shape is to blame.
            like = self.known(args[0]) if name.endswith("_like") else None
            return Element(table.CONSTANTS[name], cause=like.cause if isinstance(like, Element) else like)
        if name in table.FILLS:
            return self._elementwise(lambda value: value, [args[table.FILLS[name]]], result)
        if name in table.ALIASES | table.EXPANDS or (name == "slice" and result.shape == args[0].shape):
            return self._cast(self.read(args[0]), result, args[0].dtype)
        if name in table.RESHAPES or (name == "as_strided" and _is_whole(result, args[0])):
            return self._reshaped(name, args[0], result)
        if name in ("index", "masked_select"):
            return self.read(args[0])._replace(mask=self._mask(name, args[0], args[1]))
        if name in ("index_put", "_index_put_impl"):
            return self._assigned(*args[:4])
        if name == "scatter" and self.in_backward and _storage_of(args[2]) in self._positions:
            operand, weight, tie = self._positions[_storage_of(args[2])]
            self.ties.append(tie)
            return Element(where(weight > 0, self.read(args[3]).node * weight, 0), operand.outline)
        if name in table.RANDOM:
            self.draws.append((result.numel(), error(f"shares one draw of `{name}` among elements")))
            given = [one for one in args if isinstance(one, Tensor | float | int)]
            return self._elementwise(lambda *nodes: table.RANDOM[name](self.way.draw, *nodes), given, result)
        is_logic = result.dtype == torch.bool and name in table.ON_BOOLS
        if not is_logic and name not in table.OPERATORS:
            raise self._refusal(name, args)
        return self._operator(name, args, kwargs, result, is_logic)

    def _operator(
        self, name: str, args: Any, kwargs: Mapping[str, Any], result: Tensor, is_logic: bool
    ) -> Element:
        every: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        operands = {key: one for key, one in every.items() if not isinstance(one, str | None)}

        def build(*nodes: Node) -> Node:
            converted = map(table.condition if is_logic else table.number, nodes)
            given = {**every, **dict(zip(operands, converted, strict=True))}
            return (table.ON_BOOLS if is_logic else table.OPERATORS)[name](
                *(given[i] for i in range(len(args))), **{key: given[key] for key in kwargs}
            )

        return self._elementwise(build, list(operands.values()), result)

    def _elementwise(self, build: Any, operands: Sequence[Any], result: Tensor) -> Element:
        known = (self.element_of(one) for one in _tensors_in(operands))
        has_mask = any(one and one.mask is not None for one in known)
        values = [self.read(one, has_mask) for one in operands]
        node = build(*(one.node for one in values))
        if mask := self._same_mask([one.mask for one in values]):
            value = Element(node, next(one.outline for one in values if one.mask), mask)
        else:
            shapes = [tuple(getattr(one, "shape", ())) for one in operands]
            value = self.outlines.combined(node, list(zip(values, shapes, strict=True)), tuple(result.shape))
        return self._cast(value._replace(share=self.outlines.share(build, values, value)), result)

    def _constant(self, number: Any) -> Node:
        self.unused.pop(number, None)
        if isinstance(number, bool):
            return const(number)
        if found := self._tokens.get(number) or self.lengths.get(number):
            return found
        self._note(number)
        return const(float(number))

    def _note(self, number: float) -> None:
        if not self.way.is_literal:
            fix = "Pass the size as a scalar argument, or write the reduction with `mean`."
            self.numbers.append((number, error("computes with the size of a tensor", fix)))

    def _captured(self, tensor: Tensor) -> Known:
        """A tensor from outside is a constant if it is one number."""
        if tensor.numel() == 1 and not tensor.requires_grad:
            return self.read(tensor.item())
        return error(
            "uses a tensor that is no argument, parameter or buffer, or that was computed outside torch",
            "Pass it as an argument, or register it on the module.",
        )

    def _cast(self, value: Element, result: Tensor, source: torch.dtype | None = None) -> Element:
        node, dtype = value.node, result.dtype
        if dtype == torch.bool:
            return value._replace(node=table.condition(node), share=None)
        if node.is_condition or dtype == source:
            return value._replace(node=table.number(node))
        if not dtype.is_floating_point:
            # A float that is out of range has no defined cast.
            wraps = dtype.itemsize < 4 and not (source and source.is_floating_point)
            node = apply("trunc", node)
            return value._replace(node=table.wrapped(node, dtype) if wraps else node, share=None)
        if dtype.itemsize >= 4 or dtype in self._unrounded:
            return value
        if dtype not in table.NARROW:
            raise error(f"rounds to `{dtype}`", "`gs.round_float` has the formats that an op can round to.")
        return value._replace(node=table.narrowed(node, dtype), share=None)

    def _reshaped(self, name: str, tensor: Tensor, result: Tensor) -> Element:
        value, shape = self.read(tensor), tuple(result.shape)
        if result.dtype != tensor.dtype:
            raise error("reads the bits of a number (`view`)")
        if self.in_backward or value.outline is None or shape == tuple(tensor.shape):
            return value
        moved = [one for one in value.node.leaves if math.prod(self.outlines.of(one)) > 1]
        if not axes.is_same(shape, value.outline) and self.way.movable.issuperset(moved):
            is_kept = (axes.long_sizes(self.outlines.of(one)) == axes.long_sizes(shape) for one in moved)
            if all(is_kept) and not reduces([value.node]):
                # `w[:, None, None]` is two reshapes, and the later one counts.
                shapes = self.way.shapes
                shapes.update(
                    {one: shape for one in moved if axes.depth(shape) > axes.depth(shapes.get(one, ()))}
                )
        cause = value.cause or error(f"changes the shape of a tensor (`{name}`)")
        # A view has no record of its own.
        owner, known = self._storages[_storage_of(tensor)]
        if isinstance(known, Element):
            self._storages[_storage_of(tensor)] = owner, known._replace(cause=cause)
        return value._replace(cause=cause)

    def _reduced(
        self, name: str, tensor: Tensor, named: Mapping[str, Any], results: Sequence[Tensor]
    ) -> list[Known]:
        value, shape, dims = self.read(tensor), tuple(tensor.shape), named.get("dim")
        value = value._replace(node=table.number(value.node))
        # Decompositions use the older spelling of `var` and its kin.
        named = {**named, "correction": 0} if named.get("unbiased") is False else named
        if value.mask is not None:
            if name != "sum":
                raise error(f"takes the `{name}` of the elements that a mask selects")
            value = Element(table.choose(value.mask, value.node, const(0.0)), value.outline)
            shape, dims = value.outline or (), None
        run = self.outlines.reduction(name, value, shape, [dims] if isinstance(dims, int) else dims)
        self._remember(name, run, named)
        share = self.outlines.summand(value) if name == "sum" else None
        cause = error(
            f"has a statistic (`{name}`) that is not broadcast back along the axes that it reduces",
            "An op's results have the shape of its inputs. Reduce outside, or use `keepdim=True`.",
        )
        nodes = table.REDUCTIONS[name](run.over, value.node, **named)
        self.outlines.note(nodes[0], run.outline)
        knowns: list[Known] = [
            self._cast(Element(node, run.outline, None, share, cause), result, torch.int64)
            for node, result in zip(nodes, results, strict=False)
        ]
        if len(results) > len(nodes):
            is_extreme = where(apply("eq", value.node, nodes[0]), 1, 0)
            tie = error(f"gives the gradient of `{name}` to one of several equal elements")
            self._positions[_storage_of(results[1])] = value, is_extreme / run.over("sum", is_extreme), tie
            knowns.append(error(f"uses the position that `{name}` gives"))
        return knowns

    def _remember(self, name: str, run: Reduction, named: Mapping[str, Any]) -> None:
        """Notes the numbers that stand for the reduction's length, which autograd's formulas hold."""
        if run.runs.group:
            self._note(run.runs.group)
        elif self.way.counts and run.length > 1:
            self.lengths[run.length] = run.counted
        if name in ("mean", "var", "std", "var_mean") and run.length > 1 and not self.in_backward:
            lost = 1 if named.get("correction") is None else named["correction"]
            lengths: dict[float, Node] = {run.length: run.counted}
            if name != "mean" and run.length > lost:
                lengths[2 / (run.length - lost)] = 2 / (run.counted - lost)
            self.lengths_by_node.setdefault(torch._C._autograd._get_sequence_nr() - 1, lengths)

    def _mask(self, name: str, tensor: Tensor, indices: Any) -> Node:
        masks = _tensors_in(indices)
        if len(masks) != 1 or masks[0].dtype != torch.bool or masks[0].shape != tensor.shape:
            raise error(f"indexes a tensor (`{name}`), other than by a mask of its own shape")
        mask = self.read(masks[0])
        if mask.mask is not None:
            raise error(f"indexes by a mask what it has already indexed by one (`{name}`)")
        return mask.node

    def _assigned(self, tensor: Tensor, indices: Any, source: Tensor, accumulate: bool = False) -> Element:
        mask, old, new = self._mask("index_put", tensor, indices), self.read(tensor), self.read(source, True)
        if new.mask is None and new.outline is not None and source.numel() > 1 and any(source.stride()):
            raise error("assigns by a mask elements that the mask has not selected (`index_put`)")
        self._same_mask([mask, new.mask])
        node = table.number(old.node) + table.number(new.node) if accumulate else new.node
        outline = old.outline or self.read(_tensors_in(indices)[0]).outline
        return self._cast(Element(table.choose(mask, node, old.node), outline), tensor)

    def _same_mask(self, masks: Sequence[Node | None]) -> Node | None:
        given = [mask for mask in masks if mask is not None]
        if len(set(simplify(given))) > 1:
            raise error("combines the elements that two different masks select (`index`)")
        return given[0] if given else None

    def _number(self, func: Any, tensor: Tensor) -> Any:
        """The Python number in a tensor, for an `if`, `float()` or a parameter of torch that wants one."""
        actual = func(tensor)
        fix = "Choose with `torch.where`, which works on each element."
        try:
            value = self.read(tensor)
        except Inexpressible as cause:
            raise error(f"branches on data, or takes a number from it: it {cause.action}", fix) from None
        if not value.node.leaves:
            return actual
        if not value.node.leaves <= self.way.scalars:
            raise error("branches on data, or takes a number from it (`item`)", fix)
        if isinstance(actual, bool):
            return self.way.branch(value.node, actual)
        # A number that nothing else is likely to be, so that it is known when it comes back.
        token = actual + (abs(actual) + 1e-3) * 2.0**-40 * math.pi * (len(self._tokens) + 1)
        names = " and ".join(sorted(f"`{node.attr}`" for node in value.node.leaves))
        refusal = error(f"computes with {names} as a Python number (`float`, `int` or `range`)", SCALAR_FIX)
        self._tokens[token], self.unused[token] = value.node, refusal
        self.doubts.insert(0, refusal)
        return token

    def _refusal(self, name: str, args: Any) -> Inexpressible:
        """The error for an operator with no formula, unless one of its arguments already has an error."""
        if name in _PRODUCTS:
            return error(f"multiplies matrices (`{name}`)")
        for tensor in _tensors_in(args):
            self.read(tensor)
        fix = "If that is a loop over time, write its step with `@gs.scan`. Otherwise do it outside the op."
        return error(
            f"uses `{self._outer or name}`, which an op cannot do", fix if name == "select" else None
        )


def _storage_of(tensor: Tensor) -> int:
    key: int = tensor.untyped_storage()._cdata
    return key


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for one in value for tensor in _tensors_in(one)]
    return [value] if isinstance(value, Tensor) else []


def _is_whole(view: Tensor, base: Tensor) -> bool:
    """Whether `as_strided` only reshapes. Autograd calls it so after a write through a view."""
    return view.is_contiguous() and base.is_contiguous() and view.numel() == base.numel()


def _is_alias(first: Tensor, second: Tensor) -> bool:
    return first is not second and _storage_of(first) == _storage_of(second)
