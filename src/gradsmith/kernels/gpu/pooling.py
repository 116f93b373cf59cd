"""The source of the Triton functions that reduce the runs in a tile.

Backward recomputes a reduction and must get forward's very bits, since a quantiser rounds after it. The order
of `tl.sum` follows the way that the compiler spreads a tile over threads, which differs between kernels. So
these add terms in pairs, then pairs of pairs: the sum of two terms has no order to choose.

A run has `span` elements, a power of two, which lie `gap` apart. The result has `gap` columns.
If there are several, the runs are the tile's columns.
"""

LONGEST_SPAN = 16_384

FUNCTIONS = f'''
@triton.jit
def run_sum(value, inside, span: tl.constexpr, gap: tl.constexpr):
    """In float64. The first pairs are within a thread: neighbours in a row, halves in a column."""
    total = tl.reshape(tl.where(inside, value, 0).to(tl.float64), (inside.numel // gap, gap))
    for level in tl.static_range({LONGEST_SPAN.bit_length()}):
        if span >> level > 1:
            if gap == 1:
                total = tl.sum(tl.reshape(total, (total.shape[0] // 2, 2, 1)), 1)
            else:
                total = tl.sum(tl.reshape(total, (2, total.shape[0] // 2, gap)), 0)
    return total


@triton.jit
def run_amax(value, inside, span: tl.constexpr, gap: tl.constexpr):
    """`tl.max` drops NaN, so this compares integers that have the order of the floats, with NaN on top."""
    top: tl.constexpr = (1 << value.dtype.primitive_bitwidth - 1) - 1
    bits = value.to(tl.int32 if top < 1 << 31 else tl.int64, bitcast=True)
    keys = tl.where(inside, tl.where(value != value, top, tl.where(bits < 0, bits ^ top, bits)), -top)
    largest = tl.max(tl.reshape(keys, (inside.numel // (span * gap), span, gap)), 1)
    return tl.where(largest < 0, largest ^ top, largest).to(value.dtype, bitcast=True)


@triton.jit
def repeated(reduced, inside, span: tl.constexpr):
    """The tile in which each element has the value of its run."""
    return tl.reshape(tl.broadcast_to(reduced, (inside.numel // span, span)), inside.shape)
'''
