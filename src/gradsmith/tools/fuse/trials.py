"""The trials that a kernel must pass before it takes a module's place: equal results, and less time."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradsmith.adapters.lifting import Inexpressible
from gradsmith.adapters.models import Array
from gradsmith.tools.check.runs import EPSILON, weights
from gradsmith.tools.fuse.calls import ModuleCall
from gradsmith.tools.fuse.forward import LAST_GAP, FusedForward
from gradsmith.tools.fuse.kernels import Fitted, listed

# From a call's tensors to what the module returns.
Function = Callable[[Sequence[Any]], Any]
# What the kernel and the module gave on one probe.
_Pair = tuple[list[Array], list[Array]]
# The share of elements that may differ outright: a statistic's last bit can move one across a step.
_STRAYS = 1e-4
_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS = 5, 30, 0.1
_ROUND_VALUES = np.arange(-16, 17) / 4


class Times(NamedTuple):
    """The seconds of one forward and backward."""

    own: float
    fused: float


def verify(call: ModuleCall, fitted: Fitted, wanted: Sequence[int]) -> None:
    """Compares values and gradients: on the recorded data, on round numbers, and on larger ones."""
    pairs = _outcomes(call, fitted, wanted, order=1)
    if (index := _first_difference(call, pairs)) is not None:
        results = len(pairs[0][0]) - len(wanted)
        what = "value" if index < results else f"gradient of `{call.names[wanted[index - results]]}`"
        raise Inexpressible(f"has a {what} that the kernel does not give from the same seed")


def has_second_derivative(call: ModuleCall, fitted: Fitted, wanted: Sequence[int]) -> bool:
    """Whether the kernel's second derivative is the module's, on the same probes."""
    try:
        return _first_difference(call, _outcomes(call, fitted, wanted, order=2)) is None
    except Exception:  # The module may have none.
        return False


def times(call: ModuleCall, forward: FusedForward) -> Times:
    """The best times of interleaved rounds. The fused one includes its guards and a share of later checks."""
    adapter, wanted = call.adapter, call.wanted()
    # This is timed once, so other processes must not count.
    start = time.thread_time()
    call.read(wanted)
    check = time.thread_time() - start

    def fused(tensors: Sequence[Any]) -> Any:
        args, kwargs = call.arguments(tensors)
        return forward(*args, **kwargs)

    with call.aside(wanted) as tensors:
        sources, dys = [tensors[i] for i in wanted], _upstream(call, listed(fused(tensors)))
        samples: list[list[float]] = [[], []]
        for done in range(_MOST_ROUNDS):
            if done >= _FEWEST_ROUNDS and sum(samples[0]) > _SECONDS:
                break
            for function, taken in zip((call.own_code, fused), samples, strict=True):
                start = time.perf_counter()
                adapter.gradients(listed(function(tensors)), sources, dys)
                adapter.wait(tensors[0])
                taken.append(time.perf_counter() - start)
    return Times(min(samples[0]), min(samples[1]) + check / LAST_GAP)


def _probes(call: ModuleCall) -> Iterator[list[Any]]:
    """Values for the call's tensors: its own, then round data, and then random data with moved parameters."""
    adapter, generator = call.adapter, np.random.default_rng(0)

    def with_values(values: dict[int, Array]) -> list[Any]:
        return [
            adapter.tensor(values[i], adapter.dtype_of(one), one) if i in values else one
            for i, one in enumerate(call.tensors)
        ]

    yield call.tensors
    # A parameter that starts at 0 or 1 would hide the terms that it takes part in.
    learned = {i: adapter.array(call.tensors[i]) for i in call.wanted() if i != call.data}
    moved = {i: values + generator.uniform(0.1, 0.6, values.shape) for i, values in learned.items()}
    if call.data is not None and "float" in adapter.dtype_of(call.tensors[call.data]):
        data = adapter.array(call.tensors[call.data])
        yield with_values({call.data: np.resize(_ROUND_VALUES, data.shape)})
        moved[call.data] = generator.standard_normal(data.shape, np.float32) * 3 * (data.std() or 1)
    yield with_values(moved)


def _outcomes(call: ModuleCall, fitted: Fitted, wanted: Sequence[int], order: int) -> list[_Pair]:
    pairs = []
    for values in _probes(call):
        try:
            expected = _outcome(call, call.own_code, wanted, values, order)
        except Exception:
            # A module may refuse values outside its domain, but not those that it has been given.
            if values is call.tensors:
                raise
        else:
            pairs.append((_outcome(call, fitted, wanted, values, order), expected))
    return pairs


def _upstream(call: ModuleCall, results: Sequence[Any]) -> list[Any]:
    adapter = call.adapter
    return [
        adapter.tensor(
            np.resize(np.roll(weights(4099), i), adapter.shape_of(one)), adapter.dtype_of(one), one
        )
        for i, one in enumerate(results)
    ]


def _outcome(
    call: ModuleCall, function: Function, wanted: Sequence[int], values: Sequence[Any], order: int
) -> list[Array]:
    """The results, and then the gradients of that order."""
    adapter = call.adapter
    with call.aside(wanted, values) as tensors:
        adapter.seed(0)
        results, sources = listed(function(tensors)), [tensors[i] for i in wanted]
        gradients = adapter.gradients(results, sources, _upstream(call, results), order > 1)
        if order > 1:
            gradients = adapter.gradients(gradients, sources, _upstream(call, gradients))
        return [adapter.array(one) for one in (*results, *gradients)]


def _first_difference(call: ModuleCall, pairs: Sequence[_Pair]) -> int | None:
    """The position of the first array in which the kernel and the module differ, on any probe."""
    precision = 4 * max(EPSILON.get(call.adapter.dtype_of(one), 0) for one in call.tensors)
    for index, example in enumerate(pairs[0][1]):
        known = [np.abs(theirs[index][np.isfinite(theirs[index])]) for _, theirs in pairs]
        largest = max(one.max(initial=0) for one in known)
        for (ours, theirs), sizes in zip(pairs, known, strict=True):
            got, expected = ours[index], theirs[index]
            if example.size < pairs[0][1][0].size:
                # A sum may cancel by chance, so it is held to the size that it has on any probe.
                tolerance = max(2e-3, precision) * largest
            else:
                tolerance = max(1e-4, precision) * (np.abs(expected) + sizes.sum() / max(sizes.size, 1))
            differs = np.isfinite(expected) & ~(np.abs(got - expected) <= tolerance)
            if got.shape != expected.shape or differs.sum() > _STRAYS * differs.size:
                return index
    return None
