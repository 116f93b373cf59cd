"""A graph as the source of a Triton kernel."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gradsmith.compiler import source
from gradsmith.compiler.graph import Graph, Node, leaves_of, rewrite
from gradsmith.compiler.simplify import lower
from gradsmith.kernels.gpu.grid import BLOCK, KernelKey, Slot
from gradsmith.kernels.layout import ITEM_SIZE, Kind

IMPORTS = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
# Without these, a * b + c is rounded once, and floor(-1e-40) is 0.
OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}

_SAME_NAME = "floor ceil trunc exp expm1 log log1p tanh erf erfc sin cos atan"
# Triton's own `/`, `tl.sqrt` and `tl.exp` are approximate in float32. torch too uses CUDA's libdevice.
DIALECT = source.Dialect(
    {
        **source.OPERATORS,
        **{name: f"libdevice.{name}(a)" for name in _SAME_NAME.split()},
        "neg": "a * -1.0",  # In Triton 3.7, -a is 0 - a, which is never -0.0.
        "abs": "tl.abs(a)",
        "where": "tl.where(a, b, c)",
        "div": "libdevice.div_rn(a, b)",
        "sqrt": "libdevice.sqrt_rn(a)",
        "round": "libdevice.rint(a)",
        "exponent": "libdevice.logb(a)",
        "power_of_two": "libdevice.ldexp(tl.full((), 1.0, FLOAT), a.to(tl.int32))",
        "pow": "libdevice.pow(a, b)",
        "fmod": "libdevice.fmod(a, b)",
    },
    # A bare number would be float32 or float64 according to its size.
    constant="tl.full((), a, FLOAT)",
)

NARROWED = '''
@triton.jit
def narrowed(wide):
    """A float64 as a float32 that rounds to the same half: cut to 13 bits, the last set if any was lost."""
    lost: tl.constexpr = (1 << 40) - 1
    bits = wide.to(tl.int64, bitcast=True)
    odd = (bits | ((bits & lost) + lost)) >> 40 << 40
    return odd.to(tl.float64, bitcast=True).to(tl.float32)
'''
_LOCALS = "size rows columns program across down row column index inside byte place"
RESERVED = frozenset({*DIALECT.reserved, *_LOCALS.split(), "triton", "narrowed"})


class Parameter(NamedTuple):
    name: str
    dtype: str
    is_pointer: bool
    is_aligned: bool


class Text(NamedTuple):
    module: str
    name: str
    parameters: list[Parameter]


def fresh(names: source.Names, wish: str) -> str:
    """Triton takes only ASCII names."""
    return names.fresh(wish.encode("ascii", "replace").decode())


def write(graph: Graph, key: KernelKey) -> Text:
    """The kernel takes its inputs, its outputs, and then the integers of its grid."""
    names = source.Names(RESERVED)
    name = fresh(names, f"{graph.name}_kernel")
    body = _Body(graph, key, names)
    lines = [f"FLOAT: tl.constexpr = tl.{key.compute}", *body.lines]
    header = f"def {name}({', '.join(parameter.name for parameter in body.parameters)}):"
    kernel = "@triton.jit\n" + "\n    ".join([header, *lines]) + "\n"
    helpers = [NARROWED] if body.narrows else []
    return Text("\n".join([IMPORTS, *helpers, f"\n{kernel}"]), name, body.parameters)


def listing(graph: Graph, parameters: Sequence[str], names: source.Names) -> source.Listing:
    def mended(lines: list[str]) -> list[str]:
        # Triton 3.7 drops the sign of a constant zero.
        return [
            line.replace("tl.full((), -0.0, FLOAT)", "(tl.full((), 0.0, FLOAT) * -1.0)") for line in lines
        ]

    graph = Graph(
        graph.name, graph.inputs, rewrite(lower(graph, DIALECT.templates).outputs, _without_division)
    )
    return source.Listing(*map(mended, source.listing(graph, DIALECT, parameters, names)))


def _without_division(node: Node) -> Node:
    """Dividing by a power of two is multiplying by its inverse, which the compiler misses in libdevice."""
    if node.op == "div" and node.args[1].op == "const":
        fraction, exponent = math.frexp(node.args[1].attr)
        if abs(fraction) == 0.5 and abs(exponent) < 126:
            product: Node = node.args[0] * (1 / node.args[1].attr)
            return product
    return node


def flat_indexes(index: str) -> list[str]:
    return [
        f"program = tl.program_id(0).to(tl.{index})",
        f"index = program * {BLOCK} + tl.arange(0, {BLOCK})",
        "inside = index < size",
    ]


def load_bit(pointer: str) -> str:
    return f"((tl.load({pointer} + index // 8, inside) >> (index & 7)) & 1) != 0"


def store_bits(pointers: Sequence[str], conditions: Sequence[str]) -> list[str]:
    """Packs each condition of a flat block, eight to a byte."""
    lines = [f"byte = program * {BLOCK // 8} + tl.arange(0, {BLOCK // 8})"] if pointers else []
    for pointer, condition in zip(pointers, conditions, strict=True):
        lines += [
            f"place = tl.where(inside & ({condition}), 1 << (index & 7).to(tl.int32), 0)",
            f"place = tl.sum(tl.reshape(place, ({BLOCK // 8}, 8)), 1)",
            f"tl.store({pointer} + byte, place.to(tl.uint8), byte * 8 < size)",
        ]
    return lines


class _Body:
    def __init__(self, graph: Graph, key: KernelKey, names: source.Names):
        self._key, self._names, self._read = key, names, leaves_of(graph.outputs)
        self._operands: list[Parameter] = []
        self._integers: list[Parameter] = []
        self.narrows = False
        self.lines = self._indexes()
        values = [self._input(*pair) for pair in zip(graph.inputs, key.inputs, strict=True)]
        statements, results = listing(graph, values, names)
        self.lines += statements
        floats = [slot for slot in key.outputs if slot.kind is not Kind.BITS]
        for slot, result in zip(floats, results, strict=False):
            self.lines.append(self._store(slot, self._pointer("out", slot), result))
        pointers = [self._pointer("bits", slot) for slot in key.outputs[len(floats) :]]
        self.lines += store_bits(pointers, results[len(floats) :])
        self.parameters = [*self._operands, *self._integers]

    def _integer(self, name: str, is_aligned: bool) -> str:
        self._integers.append(Parameter(name, self._key.indexes, False, is_aligned))
        return name

    def _pointer(self, stem: str, slot: Slot) -> str:
        name = self._names.fresh(f"{stem}_ptr")
        dtype = "uint8" if slot.kind is Kind.BITS else slot.dtype
        self._operands.append(Parameter(name, dtype, True, slot.kind not in (Kind.SCALAR, Kind.BITS)))
        return name

    def _indexes(self) -> list[str]:
        key, tile = self._key, self._key.tile
        if tile is None:
            self._integer("size", key.is_even)
            return flat_indexes(key.indexes)
        self._integer("rows", False)
        self._integer("columns", key.is_even)
        return [
            f"program = tl.program_id(0).to(tl.{key.indexes})",
            f"across = tl.cdiv(columns, {tile.width})",
            "down = program // across",
            f"row = down * {tile.height} + tl.arange(0, {tile.height})",
            f"column = program % across * {tile.width} + tl.arange(0, {tile.width})",
            "index = row[:, None] * columns + column[None, :]",
            "inside = (row < rows)[:, None] & (column < columns)[None, :]",
        ]

    def _input(self, node: Node, slot: Slot) -> str:
        name = fresh(self._names, node.attr)
        if slot.kind is Kind.NUMBER:
            number = self._names.fresh(f"{name}_number")
            self._operands.append(Parameter(number, self._key.compute, False, False))
            value = f"tl.full((), {number}, FLOAT)"
        elif slot.kind is Kind.BITS:
            value = load_bit(self._pointer(name, slot))
        else:
            value = f"tl.load({self._pointer(name, slot)}{self._offset(name, slot)})"
            value += ".to(tl.float32)" * self._skips_float32(slot) + ".to(FLOAT)"
            if slot.follows_tile:
                value = f"tl.broadcast_to({value}, index.shape)"
        if node in self._read:
            self.lines.append(f"{name} = {value}")
        return name

    def _offset(self, name: str, slot: Slot) -> str:
        """What follows the pointer in a load. A remainder is always in range, so it needs no mask."""
        if slot.kind is Kind.SCALAR:
            return ""
        if slot.kind is Kind.FULL:
            return " + index, inside"
        if slot.follows_tile and slot.kind is Kind.TILED:
            return " + column[None, :], (column < columns)[None, :]"
        if slot.follows_tile:
            return f" + row[:, None] % {self._integer(self._names.fresh(f'{name}_channels'), False)}"
        if slot.kind is Kind.TILED:
            return f" + index % {self._integer(self._names.fresh(f'{name}_channels'), slot.is_even)}"
        run = self._integer(self._names.fresh(f"{name}_run"), slot.is_even)
        return f" + index // {run} % {self._integer(self._names.fresh(f'{name}_channels'), False)}"

    def _store(self, slot: Slot, pointer: str, value: str) -> str:
        terms = f"tl.where(inside, {value}, 0)"
        if slot.kind is Kind.SCALAR:
            return f"tl.store({pointer} + program, tl.sum({terms}))"
        if slot.kind is Kind.RUNS:
            return f"tl.store({pointer} + row * across + program % across, tl.sum({terms}, 1), row < rows)"
        if slot.kind is Kind.TILED:
            return f"tl.store({pointer} + down * columns + column, tl.sum({terms}, 0), column < columns)"
        if self._skips_float32(slot):
            self.narrows, value = True, f"narrowed({value})"
        return f"tl.store({pointer} + index, {value}, inside)"

    def _skips_float32(self, slot: Slot) -> bool:
        return self._key.compute == "float64" and ITEM_SIZE[slot.dtype] == 2
