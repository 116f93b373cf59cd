"""A graph as the source of a Triton kernel."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from gradsmith.compiler import source
from gradsmith.compiler.graph import Graph, Node, Scan, leaves_of, rewrite, walk
from gradsmith.compiler.simplify import lower
from gradsmith.kernels.gpu import pooling
from gradsmith.kernels.gpu.grid import BLOCK, CHANNEL_KINDS, KernelKey, Slot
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
        # Here a reduction's group, `c`, is the number of a tile's columns that a run takes up.
        **{name: f"repeated(run_{name}(a, inside, c, 1).to(FLOAT), inside, c)" for name in ("sum", "amax")},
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
_LOCALS = "size rows columns program across down row column index inside byte place depth turn"
_SCAN_LOCALS = "steps inner first time"
RESERVED = frozenset(
    {*DIALECT.reserved, *_LOCALS.split(), *_SCAN_LOCALS.split(), "triton", "narrowed", "range"}
)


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
    """A new identifier. Triton takes only ASCII ones."""
    return names.fresh(wish.encode("ascii", "replace").decode())


def write(body: "Body") -> Text:
    """The kernel's module. It takes its inputs, its outputs, any scratch memory, and its grid's integers."""
    lines = [f"FLOAT: tl.constexpr = tl.{body.key.compute}", *body.lines()]
    parameters = [*body.operands, *body.integers]
    header = f"def {body.name}({', '.join(parameter.name for parameter in parameters)}):"
    kernel = "@triton.jit\n" + "\n    ".join([header, *lines]) + "\n"
    return Text("\n".join([IMPORTS, *body.helpers, f"\n{kernel}"]), body.name, parameters)


def operations(graph: Graph) -> list[str]:
    """The primitives that a kernel of this graph computes for each element, or for each step of one."""
    if isinstance(graph, Scan):
        return operations(graph.step) + (operations(graph.history[0]) if graph.history else [])
    return [node.op for node in walk(lower(graph, DIALECT.templates).outputs) if node.args]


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


def flat_indexes(index: str, block: int = BLOCK) -> list[str]:
    return [
        f"program = tl.program_id(0).to(tl.{index})",
        f"index = program * {block} + tl.arange(0, {block})",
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


def repeating(count: str, lines: Sequence[str]) -> list[str]:
    return [f"for turn in range({count}):", *(f"    {line}" for line in lines)]


def _store_partial(slot: Slot, pointer: str, value: str) -> str:
    if slot.kind is Kind.REPEATED:
        return f"tl.store({pointer} + row * across + program % across, {value}, row < rows)"
    if slot.kind is Kind.TILED:
        return f"tl.store({pointer} + down * columns + column, {value}, column < columns)"
    return f"tl.store({pointer} + program, {value})"


class Body:
    """The statements of a kernel on a `Grid`, and the parameters that they turn out to need.

    Parameters are listed in the order in which they are asked for. Subclasses write other kernels from the
    same loads and stores.
    """

    def __init__(self, graph: Graph, key: KernelKey):
        self.graph, self.key, self.names = graph, key, source.Names(RESERVED)
        self.name = fresh(self.names, f"{graph.name}_kernel")
        self.operands: list[Parameter] = []
        self.integers: list[Parameter] = []
        self.helpers: dict[str, None] = {}

    def lines(self) -> list[str]:
        graph, key, lines = self.graph, self.key, self._indexes()
        variables, loads = self.inputs(leaves_of(graph.outputs))
        statements, results = listing(graph, variables, self.names)
        lines += [*loads.values(), *statements]
        floats = [slot for slot in key.outputs if slot.kind is not Kind.BITS]
        for slot, result in zip(floats, results, strict=False):
            lines.append(self.store(slot, self.pointer("out", slot), result))
        pointers = [self.pointer("bits", slot) for slot in key.outputs[len(floats) :]]
        return lines + store_bits(pointers, results[len(floats) :])

    def integer(self, name: str, is_aligned: bool = False) -> str:
        self.integers.append(Parameter(name, self.key.indexes, False, is_aligned))
        return name

    def pointer(self, stem: str, slot: Slot) -> str:
        name = self.names.fresh(f"{stem}_ptr")
        dtype = "uint8" if slot.kind is Kind.BITS else slot.dtype
        self.operands.append(Parameter(name, dtype, True, slot.kind not in (Kind.SCALAR, Kind.BITS)))
        return name

    def inputs(self, read: Collection[Node]) -> tuple[list[str], dict[Node, str]]:
        """A variable for each input, and the statement that loads each one that is read."""
        variables, loads = [], {}
        for node, slot in zip(self.graph.inputs, self.key.inputs, strict=True):
            variables.append(name := fresh(self.names, node.attr))
            if slot.kind is not Kind.UNREAD:
                loads[node] = f"{name} = {self._load(name, slot)}"
        return variables, {node: line for node, line in loads.items() if node in read}

    def store(self, slot: Slot, pointer: str, value: str) -> str:
        if slot.kind in (Kind.FULL, Kind.SEQUENCE):
            if self._skips_float32(slot):
                self.helpers[NARROWED], value = None, f"narrowed({value})"
            return f"tl.store({pointer}{self._offset('', slot)}, {value}, inside)"
        if slot.statistic:
            return _store_partial(slot, pointer, self._statistic(slot, value))
        return self.store_sum(slot, pointer, f"tl.where(inside, {value}, 0)")

    def store_sum(self, slot: Slot, pointer: str, terms: str) -> str:
        """`terms` are zero outside the result."""
        axis = {Kind.SCALAR: "", Kind.REPEATED: ", 1", Kind.TILED: ", 0"}[slot.kind]
        return _store_partial(slot, pointer, f"tl.sum({terms}{axis})")

    def _statistic(self, slot: Slot, value: str) -> str:
        self.helpers[pooling.FUNCTIONS] = None
        call, tile = f"run_{slot.statistic}({value}, inside", self.key.tile
        if tile is None:
            return f"tl.sum({call}, {BLOCK}, 1))"
        if slot.kind is Kind.REPEATED:
            return f"tl.reshape({call}, {tile.width}, 1), ({tile.height},))"
        return f"tl.reshape({call}, {tile.height}, {tile.width}), ({tile.width},))"

    def _indexes(self) -> list[str]:
        key, tile = self.key, self.key.tile
        if tile is None:
            self.integer("size", key.is_even)
            return flat_indexes(key.indexes)
        return [*self.columns(tile.width, f"tl.arange(0, {tile.width})"), *self.rows("down", tile.height)]

    def columns(self, count: int, offsets: str) -> list[str]:
        """Finds the program's place in the matrix, if each takes `count` of its columns."""
        self.integer("rows")
        self.integer("columns", self.key.is_even)
        return [
            f"program = tl.program_id(0).to(tl.{self.key.indexes})",
            f"across = tl.cdiv(columns, {count})",
            "down = program // across",
            f"column = program % across * {count} + {offsets}",
        ]

    def rows(self, number: str, height: int) -> list[str]:
        """Finds the elements of the tile that has this `number` from the top."""
        return [
            f"row = {number} * {height} + tl.arange(0, {height})",
            "index = row[:, None] * columns + column[None, :]",
            "inside = (row < rows)[:, None] & (column < columns)[None, :]",
        ]

    def _load(self, name: str, slot: Slot) -> str:
        if slot.kind is Kind.NUMBER:
            number = self.names.fresh(f"{name}_number")
            self.operands.append(Parameter(number, self.key.compute, False, False))
            return f"tl.full((), {number}, FLOAT)"
        if slot.kind is Kind.BITS:
            return load_bit(self.pointer(name, slot))
        mask = ", inside" * (slot.kind in (Kind.FULL, Kind.SEQUENCE))
        value = f"tl.load({self.pointer(name, slot)}{self._offset(name, slot)}{mask})"
        value += ".to(tl.float32)" * self._skips_float32(slot) + ".to(FLOAT)"
        return f"tl.broadcast_to({value}, index.shape)" if slot.follows_tile else value

    def _offset(self, name: str, slot: Slot) -> str:
        """What follows the pointer. A remainder is always in range, so it needs no mask."""
        if slot.kind not in CHANNEL_KINDS:
            return {Kind.SCALAR: "", Kind.FULL: " + index", Kind.SEQUENCE: " + place"}[slot.kind]
        if slot.follows_tile and slot.kind is Kind.TILED:
            return " + column[None, :], (column < columns)[None, :]"
        if slot.follows_tile:
            return f" + row[:, None] % {self.integer(self.names.fresh(f'{name}_channels'))}"
        if slot.kind is Kind.TILED:
            return f" + index % {self.integer(self.names.fresh(f'{name}_channels'), slot.is_even)}"
        run = self.integer(self.names.fresh(f"{name}_run"), slot.is_even)
        return f" + index // {run} % {self.integer(self.names.fresh(f'{name}_channels'))}"

    def _skips_float32(self, slot: Slot) -> bool:
        return self.key.compute == "float64" and ITEM_SIZE[slot.dtype] == 2
