"""Scans, against a loop with hand-written dual numbers that shares no code with gradsmith."""

from typing import NamedTuple

import numpy as np
import pytest

import gradsmith as gs
from tests.conformance.backend import assert_close, assert_equal, assert_same, f32


class Dual(NamedTuple):
    """A value, and its derivative in one direction."""

    value: np.ndarray
    slope: np.ndarray


def both(function, derivative):
    return lambda a, b: Dual(function(a.value, b.value), derivative(a.value, a.slope, b.value, b.slope))


# For each operation: how gradsmith writes it, and the reference. All keep a state bounded.
OPERATIONS = [
    (lambda a, b: (a + b) / 2, both(lambda a, b: (a + b) / 2, lambda a, da, b, db: (da + db) / 2)),
    (lambda a, b: a * b, both(np.multiply, lambda a, da, b, db: da * b + a * db)),
    (
        lambda a, b: gs.tanh(a - b),
        both(lambda a, b: np.tanh(a - b), lambda a, da, b, db: (da - db) / np.cosh(a - b) ** 2),
    ),
    (
        lambda a, b: gs.ops.scale_grad(a, factor=0.5) * gs.cos(b),
        both(lambda a, b: a * np.cos(b), lambda a, da, b, db: da / 2 * np.cos(b) - a * np.sin(b) * db),
    ),
    (
        lambda a, b: gs.sin(a) * gs.stop_gradient(b),
        both(lambda a, b: np.sin(a) * b, lambda a, da, b, db: np.cos(a) * da * b),
    ),
]


def random_step(random):
    """A function from (side, four inputs and two states) to two results and the two next states."""
    steps = [(random.integers(len(OPERATIONS)), *random.integers(6 + i, size=2)) for i in range(6)]
    picks = [random.integers(8, 12), random.integers(12), *random.integers(4, 12, size=2)]

    def step(side, *values):
        values = list(values)
        for operation, a, b in steps:
            values.append(OPERATIONS[operation][side](values[a], values[b]))
        # Every input and state matters to the first result.
        for position in range(6):
            values[picks[0]] = OPERATIONS[0][side](values[picks[0]], values[position])
        return tuple(values[pick] for pick in picks)

    return step


def looped(step, arrays, directions, axis):
    """The results and the last states, which have a time axis of size 1."""
    duals = [Dual(*np.broadcast_arrays(*pair)) for pair in zip(arrays, directions, strict=True)]
    shape = np.broadcast_shapes(*(one.value.shape for one in duals[:4]))
    inputs = [
        Dual(*(np.moveaxis(np.broadcast_to(part, shape), axis, 0) for part in one)) for one in duals[:4]
    ]
    one_step = inputs[0].value.shape[1:]
    states = [Dual(*(np.broadcast_to(part, one_step) for part in one)) for one in duals[4:]]
    results = [Dual(*np.zeros((2, shape[axis], *one_step))) for _ in range(2)]
    for time in range(shape[axis]):
        *now, v, u = step(1, *(Dual(one.value[time], one.slope[time]) for one in inputs), *states)
        states = [v, u]
        for result, one in zip(results, now, strict=True):
            result.value[time], result.slope[time] = one
    return [Dual(*(np.moveaxis(part, 0, axis) for part in one)) for one in results], states


@gs.op
def mix(a, b):
    return a + 2 * b


# The shape of the whole, and its time axis. They cross the kernels' vectors, tiles and chunks.
SHAPES = [
    ((5, 3, 7), 0),
    ((3, 9, 40), 1),
    ((37, 21), -1),
    ((140, 70), 0),
    ((2, 4, 200), -2),
    ((1, 6), 0),
    ((9,), 0),
]


def operand_shapes(random, shape, axis):
    step = tuple(np.delete(shape, axis))

    def within(whole):
        own = tuple(size if random.random() < 0.5 else 1 for size in whole)
        return own[random.integers(len(own) + 1) :] if random.random() < 0.5 else own

    return [shape, within(shape), within(shape), (), step, within(step)]


@pytest.mark.needs("scans")
@pytest.mark.parametrize("seed", range(len(SHAPES)))
def test_a_random_scan_matches_a_loop(backend, seed):
    random = np.random.default_rng(seed)
    (shape, axis), step = SHAPES[seed], random_step(random)

    @gs.scan
    def scan(a, b, c, d, v=gs.State(0.0), u=gs.State(0.0)):
        return step(0, a, b, c, d, v, u)

    def sequences(a, b, c, d, v, u, **options):
        return mix(*scan(a, b, c, d, v, u, axis=axis, **options))

    def last_states(a, b, c, d, v, u, **options):
        return mix(*scan(a, b, c, d, v, u, axis=axis, return_state=True, **options)[2:])

    arrays = [random.uniform(-1, 1, own).astype(np.float32) for own in operand_shapes(random, shape, axis)]
    function = last_states if seed % 3 == 2 else sequences
    dy = random.normal(size=np.delete(shape, axis) if function is last_states else shape).astype(np.float32)
    if backend.functions:
        value, gradients = backend.run(function, *arrays, dy=dy)
    else:
        tensors, dys = [*map(backend.tensor, arrays)], (backend.tensor(dy), backend.tensor(2 * dy))
        dys = (None, None, *dys) if function is last_states else (*dys, None, None)
        value = backend.array(function(*tensors))
        gradients = [*map(backend.array, scan.vjp(dys, *tensors, axis=axis, return_state=True))]
    for position, gradient in enumerate(gradients):
        direction = random.normal(size=arrays[position].shape)
        directions = [direction if at == position else 0.0 for at in range(6)]
        a, b = looped(step, [one.astype(np.float64) for one in arrays], directions, axis)[
            function is last_states
        ]
        assert_close(value, a.value + 2 * b.value, 1e-4, 1e-5)
        terms = dy * (a.slope + 2 * b.slope)
        actual = 0 if gradient is None else (gradient.reshape(direction.shape) * direction).sum()
        assert abs(actual - terms.sum()) <= 1e-4 * np.abs(terms).sum() + 1e-6, position


@gs.scan
def leaky(x, decay=0.5, v=gs.State(1.0)):
    v = decay * v + x
    return v, v


@pytest.mark.needs("scans")
def test_the_gradient_of_a_shared_input_is_summed_over_time(backend, dtype):
    x = np.array([[1, 2], [3, 4], [0, -1]], dtype)
    value, (dx, ddecay) = backend.run(leaky, x, np.array([0.5, 2], dtype))
    assert (value.dtype, dx.dtype, ddecay.dtype) == (dtype,) * 3
    assert_equal(value, [[1.5, 4], [3.75, 12], [1.875, 23]])
    assert_equal(dx, [[1.75, 7], [1.5, 3], [1, 1]])
    assert_equal(ddecay, [1.75 + 1.5 * 1.5 + 3.75, 7 + 3 * 4 + 12])


@pytest.mark.needs("scans", "eager", "float16")
def test_pieces_give_the_bits_of_the_whole_since_states_stay_wide(backend):
    x = np.random.default_rng(0).normal(size=(9, 5)).astype(np.float16)
    whole, last = leaky(backend.tensor(x), 0.9, return_state=True)
    early, v = leaky(backend.tensor(x[:4]), 0.9, return_state=True)
    late, again = leaky(backend.tensor(x[4:]), 0.9, v=v, return_state=True)
    assert (backend.array(last).dtype, backend.array(last).shape) == ("float32", (5,))
    assert_same(np.concatenate([backend.array(early), backend.array(late)]), backend.array(whole))
    assert_same(backend.array(again), backend.array(last))


@pytest.mark.needs("scans", "eager")
def test_calls_that_differ_only_in_the_axis_or_the_results_are_told_apart(backend):
    x = backend.tensor(f32([[1, 2], [3, 4]]))
    assert_equal(backend.array(leaky(x, 1.0)), [[2, 3], [5, 7]])
    assert_equal(backend.array(leaky(x, 1.0, axis=1)), [[2, 4], [4, 8]])
    assert_equal(backend.array(leaky(x, 1.0, axis=1, return_state=True)[1]), [4, 8])
    assert_equal(backend.array(leaky.step(x, 1.0)[0]), [[2, 3], [4, 5]])


@pytest.mark.needs("scans", "functions")
def test_no_steps_give_empty_results_and_the_first_states(backend):
    def last(x, v, **options):
        return leaky(x, 0.5, v, return_state=True, **options)[1]

    empty = np.zeros((0, 2), np.float32)
    assert backend.run(leaky, empty).value.shape == (0, 2)
    value, (_, dv) = backend.run(last, empty, f32([3, 4]), dy=f32([1, 2]))
    assert_equal(value, [3, 4])
    assert_equal(dv, [1, 2])


@pytest.mark.needs("long_scans")
def test_a_hundred_thousand_steps(backend):
    value, (dx, _) = backend.run(leaky, np.ones((100_000, 2), np.float32), f32([1, 0.5]))
    assert_equal(value[-1], [100_001, 2])
    assert_equal(dx[[0, -1]], [[100_000, 2], [1, 1]])


@gs.scan
def bounded_gain(x, gain, v=gs.State(0.0)):
    v = v + x * gs.ops.clip_grad(gain, limit=1.0)
    return v, v


@pytest.mark.needs("scans")
def test_a_nonlinear_rule_on_a_shared_input_sees_each_steps_own_sum(backend):
    x = f32([[1, 1], [0.125, 0.125], [-3, 1]])
    _, (_, dgain) = backend.run(bounded_gain, x, f32([2]))
    assert_equal(dgain, [1 + 0.5 - 1])


@gs.op
def noisy(w):
    return w * gs.uniform()


@gs.scan
def drawing(x, w, v=gs.State(0.0)):
    return x * gs.uniform() + noisy(w), v


@pytest.mark.needs("scans")
def test_each_step_draws_its_own_noise_and_backward_sees_it(backend):
    value, (dx, dw) = backend.run(drawing, np.ones((40, 3), np.float32), f32([1]))
    shared = value - dx
    assert len(np.unique(dx)) > 110
    assert_close(shared, shared[:, :1].repeat(3, 1), atol=1e-6)
    assert len(np.unique(shared[:, 0].round(5))) > 35
    assert_close(dw, [shared.sum()], 1e-5)


@gs.scan
def product(x, v=gs.State(1.0)):
    return v * x * x, v * x


@pytest.mark.needs("scans", "second_order", "functions")
def test_a_second_derivative(backend):
    """The results add up to a^2 + a b^2, whose gradient adds up to 2 a + b^2 + 2 a b."""
    assert_equal(backend.second_derivative(product, f32([2, 3])), [2 + 6, 6 + 4])


@gs.scan
def rooted(x, v=gs.State(0.0)):
    return gs.sqrt(v) + x, v + x


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.needs("scans", "forward_mode")
def test_a_first_state_that_does_not_move_adds_no_tangent_even_where_its_slope_is_infinite(backend):
    assert_equal(backend.tangent(rooted, (f32([4, 1]),), (f32([1, 2]),)), [1, 2.25])


@pytest.mark.needs("scans", "eager")
def test_vjp_and_explain(backend):
    x, v = backend.tensor(f32([[1, 2, 3], [4, 5, 6]])), backend.tensor(f32([1, 2]))
    dx, ddecay, dv = leaky.vjp((None, v), x, 0.5, v, axis=1, return_state=True)
    assert ddecay is None
    assert_equal(backend.array(dx), [[0.25, 0.5, 1], [0.5, 1, 2]])
    assert_equal(backend.array(dv), [0.125, 0.25])
    assert "for each step, from the last:" in leaky.explain(x)
    assert_equal(backend.array(leaky.step(v, 0.5, v)[1]), [1.5, 3])


@pytest.mark.needs("scans", "layers")
def test_a_layer_lines_up_its_parameters_and_first_states(backend):
    model = backend.layer(leaky, decay=gs.Param([0.5, 2], axis=1), v=gs.Param([1, -1], axis=1), axis=2)
    step = model.step(np.ones((2, 2, 2), np.float32))
    assert_equal(step.value, [[[1.5, 1.75], [-1, -1]]] * 2)
    assert_equal(step.parameters["v"], [2 * 0.75, 2 * 6])


@pytest.mark.needs("scans", "eager")
def test_bad_calls_name_the_op_the_cause_and_the_fix(backend):
    x, other = (backend.tensor(np.ones(shape, np.float32)) for shape in ((4, 3), (5, 3)))
    for message, arguments in {
        r"`leaky` scans along `axis=2`.*\(4, 3\)": {"axis": 2},
        r"`axis` of `leaky` is not an int": {"axis": 1.0},
        r"`return_state` of `leaky` is not a bool": {"return_state": "yes"},
        r"state `v` of `leaky` has the shape \(4, 3\), and one step has \(3,\)": {"v": x},
        r"`leaky` have shapes that do not broadcast: `x` \(4, 3\), `decay` \(5, 3\)": {"decay": other},
    }.items():
        with pytest.raises(gs.GradsmithError, match=message):
            leaky(x, **arguments)
