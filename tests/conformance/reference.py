"""Random ops, and a reference that shares no code with gradsmith: a NumPy tape, one step at a time."""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import gradsmith as gs

INPUTS = 3
CONSTANTS = (0.0, 1.0, -1.0, 0.5, 2.0, 0.1, -3.0)


class Rule(NamedTuple):
    write: Callable  # in gradsmith's language
    value: Callable
    # (dy, y, *args) -> for each argument: None, a gradient, or (a gradient, where it exists)
    gradients: Callable
    rounds: bool = True


def flat(write, value):
    return Rule(write, value, lambda dy, y, *args: [None] * len(args), rounds=False)


def smooth(write, value, slope):
    return Rule(write, value, lambda dy, y, x: [dy * slope(y, x)])


def choice(write, test):
    return Rule(
        write,
        lambda a, b, c: np.where(test(a, b), b, c),
        lambda dy, y, a, b, c: [None, (dy, test(a, b)), (dy, ~test(a, b))],
        rounds=False,
    )


def larger(a, b):
    return np.where(a == b, a, np.maximum(a, b))


def smaller(a, b):
    return np.where(a == b, a, np.minimum(a, b))


def unless_nan(y, dy):
    """The language says nothing of a gradient at NaN, and a NaN here keeps it out of the comparison."""
    return np.where(np.isnan(y), np.nan, dy)


def extremum(write, value):
    def gradients(dy, y, a, b):
        share = unless_nan(y, np.where(a == b, dy / 2, dy))
        return [(share, (y == x) | np.isnan(y)) for x in (a, b)]

    return Rule(lambda a, b: write(a, b), value, gradients, rounds=False)


def clip_gradients(dy, y, x, low, high):
    to_x = (low <= x) & (x <= high)
    to_low = (x < low) & (low <= high)
    return [(unless_nan(y, dy), taken | np.isnan(y)) for taken in (to_x, to_low, ~to_x & ~to_low)]


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


erf, erfc = (np.vectorize(function, otypes=[float]) for function in (math.erf, math.erfc))

# With their true gradients.
EXACT = {
    "add": Rule(lambda a, b: a + b, np.add, lambda dy, y, a, b: [dy, dy]),
    "sub": Rule(lambda a, b: a - b, np.subtract, lambda dy, y, a, b: [dy, -dy]),
    "mul": Rule(lambda a, b: a * b, np.multiply, lambda dy, y, a, b: [dy * b, dy * a]),
    "div": Rule(lambda a, b: a / b, np.divide, lambda dy, y, a, b: [dy / b, -dy * y / b]),
    "mod": Rule(lambda a, b: a % b, np.mod, lambda dy, y, a, b: [dy, -dy * np.floor_divide(a, b)]),
    "floordiv": flat(lambda a, b: a // b, np.floor_divide),
    "neg": Rule(lambda x: -x, np.negative, lambda dy, y, x: [-dy], rounds=False),
    "abs": Rule(lambda x: abs(x), np.abs, lambda dy, y, x: [(dy * np.sign(x), x != 0)], rounds=False),
    "floor": flat(gs.floor, np.floor),
    "ceil": flat(gs.ceil, np.ceil),
    "round": flat(gs.round, np.rint),
    "trunc": flat(gs.trunc, np.trunc),
    "sign": flat(gs.sign, np.sign),
    "maximum": extremum(gs.maximum, larger),
    "minimum": extremum(gs.minimum, smaller),
    "clip": Rule(gs.clip, lambda x, low, high: smaller(larger(x, low), high), clip_gradients, rounds=False),
    **{
        test.__name__: choice(lambda a, b, c, test=test: gs.where(test(a, b), b, c), test)
        for test in (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
    },
    "logic": choice(
        lambda a, b, c: gs.where((~(gs.floor(a) < 1) & gs.isfinite(b)) | gs.isnan(a), b, c),
        lambda a, b: (~(a < 1) & np.isfinite(b)) | np.isnan(a),
    ),
}
SMOOTH = {
    # torch's own square root is not correctly rounded.
    "sqrt": smooth(gs.sqrt, np.sqrt, lambda y, x: 0.5 / y),
    "rsqrt": smooth(gs.rsqrt, lambda x: 1 / np.sqrt(x), lambda y, x: -0.5 * y / x),
    "exp": smooth(gs.exp, np.exp, lambda y, x: y),
    "expm1": smooth(gs.expm1, np.expm1, lambda y, x: np.exp(x)),
    "log": smooth(gs.log, np.log, lambda y, x: 1 / x),
    "log1p": smooth(gs.log1p, np.log1p, lambda y, x: 1 / (1 + x)),
    "tanh": smooth(gs.tanh, np.tanh, lambda y, x: 1 - y * y),
    "sigmoid": smooth(gs.sigmoid, sigmoid, lambda y, x: y * sigmoid(-x)),
    "softplus": smooth(gs.softplus, lambda x: np.logaddexp(0, x), lambda y, x: sigmoid(x)),
    "erf": smooth(gs.erf, erf, lambda y, x: 2 / math.sqrt(math.pi) * np.exp(-x * x)),
    "erfc": smooth(gs.erfc, erfc, lambda y, x: -2 / math.sqrt(math.pi) * np.exp(-x * x)),
    "sin": smooth(gs.sin, np.sin, lambda y, x: np.cos(x)),
    "cos": smooth(gs.cos, np.cos, lambda y, x: -np.sin(x)),
    "atan": smooth(gs.atan, np.arctan, lambda y, x: 1 / (1 + x * x)),
    "cube": smooth(lambda x: x**3, lambda x: x**3, lambda y, x: 3 * x * x),
    "power": Rule(
        lambda a, b: (abs(a) + 0.5) ** b,
        lambda a, b: (abs(a) + 0.5) ** b,
        lambda dy, y, a, b: [
            (dy * y * b / (abs(a) + 0.5) * np.sign(a), a != 0),
            dy * y * np.log(abs(a) + 0.5),
        ],
    ),
}
# With gradients that are not their derivatives.
LINEAR_RULES = {
    "stop_gradient": flat(gs.stop_gradient, lambda x: x),
    "surrogate": Rule(gs.surrogate, lambda a, b: a, lambda dy, y, a, b: [None, dy], rounds=False),
    "sign_ste": Rule(
        lambda x: gs.ops.sign_ste(x),
        lambda x: np.where(x >= 0, 1, -1).astype(x.dtype),
        lambda dy, y, x: [np.where(abs(x) <= 1, dy, 0)],
        rounds=False,
    ),
}
NONLINEAR_RULES = {
    "lower_bound": Rule(
        lambda a, b: gs.ops.lower_bound(a, b),
        larger,
        lambda dy, y, a, b: [np.where((a >= b) | (dy < 0), dy, np.where(np.isnan(dy), dy, 0)), None],
        rounds=False,
    )
}
RULES = {**EXACT, **SMOOTH, **LINEAR_RULES, **NONLINEAR_RULES}


def arity(name):
    write = RULES[name].write
    return write.__code__.co_argcount - len(write.__defaults__ or ())


def random_steps(random, names):
    """A step is a name, and its arguments' positions among the inputs, the option, CONSTANTS and steps."""
    first = INPUTS + 1 + len(CONSTANTS)
    steps = []
    for index in range(random.integers(2, 8)):
        name = names[random.integers(len(names))]
        traced = [*range(INPUTS), *range(first, first + index)]
        pools = [traced if random.random() < 0.75 else range(first) for _ in range(arity(name))]
        # One argument is the previous step, so that every step counts.
        pools[random.integers(len(pools))] = [traced[-1] if index else 0]
        steps.append((name, tuple(int(random.choice(pool)) for pool in pools)))
    return steps


def as_op(steps):
    def random_op(a, b, c, *, k=1.0):
        values = [a, b, c, k, *CONSTANTS]
        for name, arguments in steps:
            values.append(RULES[name].write(*(values[position] for position in arguments)))
        return values[-1]

    return gs.op(random_op)


def unchanged(value, scale=None):
    return value


def forward(steps, operands, dtype, nudge=unchanged):
    """Every value, in `dtype`. `operands` are the inputs, the option and the constants."""
    values = [np.asarray(operand).astype(dtype) for operand in operands]
    for name, arguments in steps:
        value = np.asarray(
            RULES[name].value(*np.broadcast_arrays(*(values[position] for position in arguments)))
        )
        values.append(nudge(value) if RULES[name].rounds else value)
    return values


def clear_of_jumps(steps, values, eps, allow_zero=True):
    """False where a remainder is within rounding of zero, which it can then hit and a nudge cannot."""
    clear = True
    for (name, arguments), remainder in zip(steps, values[-len(steps) :], strict=True):
        if name == "mod":
            a, b = (values[position] for position in arguments)
            distance = np.minimum(abs(remainder), abs(b - remainder))
            clear = clear & (((remainder == 0) & allow_zero) | ~(distance <= 8 * eps * abs(a)))
    return clear


def sum_to(value, shape):
    lead = value.ndim - len(shape)
    axes = (*range(lead), *(lead + axis for axis, size in enumerate(shape) if size == 1))
    return value.sum(axes).reshape(shape)


def backward(steps, values, dy, nudge=unchanged):
    """The gradient of every value, and every term of those sums. A term that does not exist adds nothing."""
    terms = [[] for _ in values]
    terms[-1].append((dy, np.ones(dy.shape, bool)))
    gradients = [None] * len(values)
    for position in reversed(range(len(values))):
        shape = values[position].shape
        total, size, exists = np.zeros(shape), np.zeros(shape), np.zeros(shape, bool)
        for term, where in terms[position]:
            total = total + sum_to(term, shape)
            size = size + sum_to(abs(term), shape)
            exists = exists | (sum_to(where, shape) > 0)
        gradient = gradients[position] = nudge(total, size)
        if (index := position - len(values) + len(steps)) < 0 or not terms[position]:
            continue
        name, arguments = steps[index]
        # A smooth function's slope may be computed from a rounded multiple of its argument.
        args = [nudge(values[i]) if name in SMOOTH else values[i] for i in arguments]
        for i, given in zip(arguments, RULES[name].gradients(gradient, values[position], *args), strict=True):
            if given is not None:
                term, where = given if isinstance(given, tuple) else (given, True)
                terms[i].append((np.where(exists & where, term, 0), exists & where))
    return gradients, [term for some in terms for term, _ in some]
