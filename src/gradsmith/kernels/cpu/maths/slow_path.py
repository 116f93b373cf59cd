"""Scalar code for rare arguments, kept out of the hot loop so that it costs little to compile or to skip."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from llvmlite import ir

from gradsmith.kernels.cpu.vector import I32, Vec

# Takes and returns vectors of one lane. It sees every lane, so it must be safe and must end on any bits.
Routine = Callable[..., Sequence[Vec]]


def replace_where(mask: Vec, results: Sequence[Vec], routine: Routine, *arguments: Vec) -> list[Vec]:
    """`results`, with the routine's in the lanes of the mask. It runs only if there is such a lane."""
    builder = mask.builder
    start, rare, joined = builder.block, builder.append_basic_block(), builder.append_basic_block()
    packed = builder.bitcast(mask.value, ir.IntType(mask.lanes))
    builder.cbranch(builder.icmp_unsigned("!=", packed, packed.type(0)), rare, joined).set_weights([1, 2000])

    builder.position_at_end(rare)
    returned = builder.call(_lane_by_lane(routine, arguments, results), [x.value for x in arguments])
    replaced = [mask.select(x.wrap(builder.extract_value(returned, i)), x) for i, x in enumerate(results)]
    builder.branch(joined)

    builder.position_at_end(joined)
    merged = [x.wrap(builder.phi(x.value.type)) for x in results]
    for phi, usual, unusual in zip(merged, results, replaced, strict=True):
        phi.value.add_incoming(usual.value, start)
        phi.value.add_incoming(unusual.value, rare)
    return merged


def repeat(state: Sequence[Vec], step: Callable[..., tuple[Vec, Sequence[Vec]]]) -> Sequence[Vec]:
    """A do-while loop over one-lane vectors. `step` returns whether to go on, and the next state."""
    builder = state[0].builder
    start, loop, done = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(loop)
    builder.position_at_end(loop)
    current = [x.wrap(builder.phi(x.value.type)) for x in state]
    again, following = step(*current)
    for phi, first, later in zip(current, state, following, strict=True):
        phi.value.add_incoming(first.value, start)
        phi.value.add_incoming(later.value, builder.block)
    builder.cbranch(only_lane(again), loop, done)
    builder.position_at_end(done)
    return following


def only_lane(x: Vec) -> ir.Value:
    return x.builder.extract_element(x.value, I32(0))


def _lane_by_lane(routine: Routine, arguments: Sequence[Vec], like: Sequence[Vec]) -> ir.Function:
    first = arguments[0]
    name = f"{routine.__name__}.v{first.lanes}f{first.bits}"
    if name in first.builder.module.globals:
        return first.builder.module.globals[name]
    result_type = ir.LiteralStructType([x.value.type for x in like])
    key = ir.FunctionType(result_type, [x.value.type for x in arguments])
    function = ir.Function(first.builder.module, key, name)
    function.linkage = "private"
    for attribute in ("noinline", "nounwind"):
        function.attributes.add(attribute)

    builder = ir.IRBuilder(function.append_basic_block())
    inputs = [builder.alloca(x.value.type) for x in arguments]
    outputs = [builder.alloca(x.value.type) for x in like]
    for value, slot in zip(function.args, inputs, strict=True):
        builder.store(value, slot)

    def step(index: Vec) -> tuple[Vec, Sequence[Vec]]:
        def lane(slot: ir.Value) -> ir.Value:
            one_lane = ir.VectorType(slot.allocated_type.element, 1)
            return builder.gep(builder.bitcast(slot, one_lane.as_pointer()), [only_lane(index)])

        values = routine(*(index.wrap(builder.load(lane(slot))) for slot in inputs))
        for value, slot in zip(values, outputs, strict=True):
            builder.store(value.value, lane(slot))
        following = index + 1
        return following < first.lanes, [following]

    repeat([Vec(builder, ir.VectorType(I32, 1)(0), first.target)], step)
    result = result_type(ir.Undefined)
    for i, slot in enumerate(outputs):
        result = builder.insert_value(result, builder.load(slot), i)
    builder.ret(result)
    return function


def integer_parts(x: Vec) -> tuple[Vec, Vec]:
    """m and e of a float64, with |x| = m 2^(e - 1075)."""
    bits = abs(x).as_integer()
    field = bits.lshr(52)
    exponent = (field == 0).select(1, field)
    return bits - ((exponent - 1) << 52), exponent
