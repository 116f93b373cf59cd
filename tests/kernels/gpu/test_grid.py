import itertools

import pytest

from gradsmith.kernels.gpu.grid import BLOCK, Grid
from gradsmith.kernels.layout import Access, Frame, Kind

FULL = Access(Kind.FULL, "float32")


def per_channel(outer, channels, inner):
    access = Frame.like((outer, channels, inner), None).access((channels, 1), (1, 1), "float32")
    return Grid("float32", outer * channels * inner, [FULL, access], [FULL, access])


@pytest.mark.parametrize(("size", "index"), [(2**31 - 2 * BLOCK, "int32"), (2**31 - 1, "int64")])
def test_indexes_widen_before_a_masked_one_would_overflow(size, index):
    assert Grid("float32", size, [FULL], [FULL]).key.indexes == index


def test_the_masked_rows_of_a_tile_count_too():
    assert per_channel(1, 3, 2**29).key.indexes == "int64"
    assert per_channel(2**10, 3, 2**19).key.indexes == "int32"


@pytest.mark.parametrize("shape", [(64, 64, 56 * 56), (256, 512, 7 * 7), (2**16, 64, 1), (2**16, 3, 1)])
def test_usual_shapes_waste_little_and_write_few_partial_sums(shape):
    grid = per_channel(*shape)
    outer, channels, inner = grid.partial_shape(grid.outputs[1])
    assert grid.programs * BLOCK <= 1.5 * grid.size
    assert outer * channels * inner <= grid.size / 32


def test_shapes_share_a_few_kernels_and_each_has_a_small_sample():
    shapes = itertools.product((2, 100), (2, 3, 16, 50, 64, 1000), (*range(1, 300), 784, 1024, 1025))
    grids = {grid.key: grid for grid in itertools.starmap(per_channel, shapes)}
    assert len(grids) <= 20
    for grid in map(Grid.sample, grids.values()):
        assert grid.programs >= 4
        assert grid.size <= 8 * BLOCK
