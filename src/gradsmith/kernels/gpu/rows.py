"""The kernel of a graph whose reductions are over rows or groups (`kernels/runs.py`). It visits memory once.

It sees the result as a matrix whose rows are the reduced axes, and each program holds a tile of whole runs in
registers. A run takes up a *span* of the tile's columns, which is its length rounded up to a power of two.
"""

import math
from collections.abc import Sequence

from gradsmith.compiler.graph import Graph, Node, Runs, leaf, leaves_of, rewrite, substitute, walk
from gradsmith.compiler.memo import per_graph
from gradsmith.compiler.primitives import REDUCTIONS
from gradsmith.compiler.simplify import lower
from gradsmith.kernels import runs as reaching
from gradsmith.kernels.gpu import grid, pooling, text
from gradsmith.kernels.gpu.grid import ALIGNMENT, CHANNEL_KINDS, AnyGrid, KernelKey, Slot, Tile
from gradsmith.kernels.layout import Access, Frame, Kind

# As in `KernelKey`.
Groups = tuple[int | None, ...]

# For tiles of groups, which need not hold a whole row. Few, because each is another kernel to compile.
_WIDTHS = (1024, 256, 64, 16, 4)
# A program that sums down the columns takes up to so many tiles, as long as that leaves enough programs.
_DEEPEST, _ENOUGH_PROGRAMS = 32, 512


def obstacle(graph: Graph, frame: Frame) -> str | None:
    """Why kernels cannot do the graph's reductions over this frame, if they cannot."""
    groups = [min(one.group, _line(one, frame)) for one in reaching.runs_in(graph) if one.group]
    if max(groups, default=0) > pooling.LONGEST_SPAN:
        return f"a reduction's groups are longer than {pooling.LONGEST_SPAN:,} elements"
    return reaching.obstacle(graph, frame)


def split(graph: Graph, frame: Frame) -> reaching.Split:
    """The graph as passes for the GPU, like `runs.split`.

    Whether a reduction counts as a row does not depend on the others, so it adds in one order in every
    kernel.
    """
    rows = [
        runs
        for runs in reaching.runs_in(graph)
        if reaching.row_of(runs, frame) and (runs.group or _line(runs, frame) <= pooling.LONGEST_SPAN)
    ]
    return _split(graph, frozenset(rows))


@per_graph
def _split(graph: Graph, rows: frozenset[Runs]) -> reaching.Split:
    """The passes. Each earlier one has one kind of run, so its tile is the same in forward and backward."""
    every = frozenset(reaching.runs_in(graph))
    fit_one_tile = len(rows) <= 1 or (
        len({runs.axes for runs in rows}) == 1 and not any(_is_padded(runs.group) for runs in rows)
    )
    if fit_one_tile and rows == every:
        return reaching.Split((), graph)
    outputs = lower(graph, text.DIALECT.templates).outputs
    statistics = [node for node in walk(outputs) if node.op in REDUCTIONS and node.attr not in rows]
    rows_come_last = not any(node.op in REDUCTIONS and node.attr in rows for node in walk(statistics))
    known: dict[Node, Node] = {}
    earlier = []
    for batch in reaching.by_depth(outputs, every - rows if fit_one_tile and rows_come_last else every):
        for runs in dict.fromkeys(node.attr for node in batch):
            alike = tuple(node for node in batch if node.attr == runs)
            values = substitute(alike if runs in rows else [node.args[0] for node in alike], known)
            part = Graph(graph.name, (*graph.inputs, *known.values()), values)
            earlier.append((part, () if runs in rows else alike))
            known.update((node, leaf(node.op)) for node in alike)
    last = Graph(graph.name, (*graph.inputs, *known.values()), substitute(outputs, known))
    return reaching.Split(tuple(earlier), last)


def matrix_of(graph: Graph, frame: Frame) -> tuple[tuple[int, int], Groups]:
    """The shape of the matrix and the groups, for a graph that `split` has left whole."""
    every = reaching.runs_in(graph)
    columns = _line(every[0], frame)
    groups = tuple(runs.group if runs.group and runs.group < columns else None for runs in every)
    return (frame.size // columns, columns), groups


def on_matrix(graph: Graph, groups: Groups) -> Graph:
    """The graph's values, with each reduction along the last axis in these groups."""
    new = dict(zip(reaching.runs_in(graph), groups, strict=True))

    def change(node: Node) -> Node:
        return Node(node.op, node.args, Runs((-1,), new[node.attr])) if node.op in REDUCTIONS else node

    return Graph(graph.name, graph.inputs, rewrite(lower(graph, text.DIALECT.templates).outputs, change))


class RowGrid(AnyGrid):
    """The grid of a pass with rows or groups.

    An output in REPEATED is summed along the matrix's rows, and one that is TILED down its columns.
    """

    def __init__(
        self,
        compute: str,
        shape: tuple[int, int],
        groups: Groups,
        inputs: Sequence[Access],
        outputs: Sequence[Access],
        like: KernelKey | None = None,
    ):
        rows, columns = self.shape = shape
        self.size, self.inputs, self.outputs = rows * columns, inputs, outputs
        tile = like.tile if like and like.tile else Tile(Kind.REPEATED, _width(columns, groups))
        slots = tuple(self._output_slot(access, compute) for access in outputs)
        self._across, depth = grid.blocks(columns, _covered(tile, groups)), 1
        if sums_down := _sums_down(slots):
            tiles = grid.blocks(rows, tile.height) * self._across
            depth = 2 if like else max(1, min(_DEEPEST, tiles // _ENOUGH_PROGRAMS))
        self._down = grid.blocks(rows, tile.height * depth)
        self.programs = self._down * self._across
        self.key = like or KernelKey(
            compute,
            grid.indexes_for((rows + tile.height * depth) * columns + tile.width),
            tuple(map(self._input_slot, inputs)),
            slots,
            tile,
            columns % ALIGNMENT == 0,
            groups,
            min(max(grid.WARPS, tile.width // 256), 16),
        )
        self.integers = [rows, columns, *[depth] * sums_down, *grid.input_integers(inputs, self.key)]

    def partial_shape(self, output: Access) -> tuple[int, int, int] | None:
        if output.kind not in CHANNEL_KINDS:
            return (1, 1, self.programs) if output.kind is Kind.SCALAR else None
        columns, channels, inner = self.shape[1], output.channels, output.inner
        kind = self._output_slot(output, "").kind
        outer = (self._down * columns if kind is Kind.TILED else self.size) // (channels * inner)
        return outer, channels, inner // columns * self._across if kind is Kind.REPEATED else inner

    def sample(self) -> "RowGrid":
        key, tile = self.key, self.key.tile
        assert tile is not None
        if None in key.groups:
            columns = max(ALIGNMENT, tile.width - ALIGNMENT) if key.is_even else tile.width - 1
        else:
            columns = grid.ragged(_covered(tile, key.groups), key.is_even)
        rows = 3 * (tile.height * (1 + _sums_down(key.outputs)) // 3 + 1)
        return RowGrid(key.compute, (rows, columns), key.groups, *grid.sample_operands(key, columns), key)

    def _input_slot(self, access: Access) -> Slot:
        columns = self.shape[1]
        by_row, by_column = (
            Access(Kind.REPEATED, "", access.channels, columns),
            Access(Kind.TILED, "", columns),
        )
        return grid.input_slot(access, by_column if access.inner == 1 else by_row)

    def _output_slot(self, access: Access, compute: str) -> Slot:
        if access.kind not in CHANNEL_KINDS:
            return Slot(access.kind, access.dtype if access.kind is Kind.FULL else compute)
        if access.inner % self.shape[1] == 0:
            return Slot(Kind.REPEATED, compute)
        # Channels that follow neither side of the matrix leave each term as a partial sum of its own.
        return Slot(Kind.FULL if self.shape[1] % (access.channels * access.inner) else Kind.TILED, compute)


class RowBody(text.Body):
    """The statements of a kernel on a `RowGrid`."""

    def lines(self) -> list[str]:
        key, tile = self.key, self.key.tile
        assert tile is not None
        self.helpers[pooling.FUNCTIONS] = None
        before, after = self._columns(tile), []
        if sums_down := _sums_down(key.outputs):
            self.integer("depth")
        during = self.rows("(down * depth + turn)" if sums_down else "down", tile.height)
        graph, counts = self._in_spans(tile)
        variables, loads = self.inputs(leaves_of(graph.outputs))
        during += loads.values()
        for count in counts:
            variables.append(self.names.fresh("count"))
            during.append(f"{variables[-1]} = {count}")
        statements, results = text.listing(graph, variables, self.names)
        during += statements
        for slot, result in zip(key.outputs, results, strict=True):
            pointer = self.pointer("out", slot)
            if not sums_down or slot.kind in (Kind.FULL, Kind.REPEATED):
                during.append(self.store(slot, pointer, result))
                continue
            total = self.names.fresh("total")
            before.append(f"{total} = tl.full(({tile.height}, {tile.width}), 0.0, FLOAT)")
            during.append(f"{total} += tl.where(inside, {result}, 0)")
            after.append(self.store_sum(slot, pointer, total))
        return [*before, *(text.repeating("depth", during) if sums_down else during), *after]

    def _columns(self, tile: Tile) -> list[str]:
        """Finds the tile's columns. A place past the end of its group gets a column outside the matrix."""
        group, places = self.key.groups[0], f"tl.arange(0, {tile.width})"
        if group is None or not _is_padded(group):
            return self.columns(tile.width, places)
        span = _span(group)
        return [
            f"place = {places}",
            *self.columns(_covered(tile, (group,)), f"place // {span} * {group} + place % {span}"),
            f"column = tl.where(place % {span} < {group}, column, columns)",
        ]

    def _in_spans(self, tile: Tile) -> tuple[Graph, list[str]]:
        """The graph as the dialect prints it. Runs' lengths become further inputs, with these values."""
        graph = on_matrix(self.graph, self.key.groups)
        counts: dict[Node, str] = {}

        def change(node: Node) -> Node:
            if node.op not in REDUCTIONS:
                return node
            group = node.attr.group
            if node.op != "sum" or node.args[0].op != "const" or node.args[0].attr != 1:
                return Node(node.op, node.args, Runs((-1,), _span(group or tile.width)))
            short = f"tl.minimum(columns - column // {group} * {group}, {group})[None, :]"
            counts[count := leaf("count")] = (
                f"tl.broadcast_to({short}, index.shape).to(FLOAT)" if group else "columns.to(FLOAT)"
            )
            return count

        outputs = rewrite(graph.outputs, change)
        return Graph(graph.name, (*graph.inputs, *counts), outputs), [*counts.values()]


def _line(runs: Runs, frame: Frame) -> int:
    return math.prod(frame.shape[axis] for axis in runs.axes)


def _span(length: int) -> int:
    return 1 << (length - 1).bit_length()


def _is_padded(group: int | None) -> bool:
    return group is not None and _span(group) != group


def _sums_down(outputs: Sequence[Slot]) -> bool:
    return any(slot.kind is Kind.TILED for slot in outputs)


def _width(columns: int, groups: Groups) -> int:
    least = max(_WIDTHS[-1], *(_span(group or columns) for group in groups))
    return least if None in groups else grid.best([*(one for one in _WIDTHS if one > least), least], columns)


def _covered(tile: Tile, groups: Groups) -> int:
    """How many of the matrix's columns a tile holds. A padded group is the only kind of run in its kernel."""
    return tile.width // _span(groups[0]) * groups[0] if groups[0] else tile.width
