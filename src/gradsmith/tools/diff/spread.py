"""The comparison of a random layer whose draws cannot be paired with the recorded ones.

The port runs many times with noise of its own. If it is right, the recorded values are one more such run. So
a few statistics are taken of every run, and the recording's must not stand out.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gradsmith.adapters.models import Array
from gradsmith.tools.record.readings import Reading
from gradsmith.tools.record.verdict import ReadingVerdict, are_alike, are_identical, judged

# A fault is believed only after the larger number of runs, since rare noise may not show in the smaller.
_RUNS = (16, 96)
# For a port that has made no draw that we can see, and so is probably not random at all.
_FEW_RUNS = 4
_DEVIATIONS = 6
# Of a larger tensor, this many stretches of this many neighbouring elements are read.
_STRETCHES = 128
# A child's recorded result has come from the reference's noise, so what follows it is compared loosely.
_LOOSE = 0.5


class Spread(NamedTuple):
    """The verdicts on the readings that do not vary, and each of the others that is wrong, with why."""

    verdicts: list[ReadingVerdict]
    faults: list[tuple[Reading, str]]
    is_random: bool


def compare_spread(
    readings: Sequence[Reading], again: Callable[[], Sequence[Reading]], seems_steady: bool
) -> Spread:
    places = [_sampled(reading.actual.size) for reading in readings]
    samples: list[list[Array]] = [[] for _ in readings]
    varies = [False] * len(readings)
    for more in np.diff([0, *[_FEW_RUNS] * seems_steady, *_RUNS]):
        for run in (again() for _ in range(more)):
            # A weight's gradient is not read if it is zero on both sides, so runs may differ in length.
            by_name = {(one.what, one.actual.shape): one for one in run}
            for i, first in enumerate(readings):
                reading = (
                    run[i]
                    if are_alike(readings[i : i + 1], run[i : i + 1])
                    else by_name.get((first.what, first.actual.shape))
                )
                if reading is not None:
                    samples[i].append(reading.actual.reshape(-1)[places[i]].astype(np.float64))
                    pair = ([one._replace(kind="forward")] for one in (first, reading))
                    varies[i] = varies[i] or not are_identical(*pair)
        steady = [reading for reading, is_varied in zip(readings, varies, strict=True) if not is_varied]
        random = [i for i, is_varied in enumerate(varies) if is_varied]
        earliest = min((readings[i].after for i in random if readings[i].kind == "forward"), default=0)
        faults = []
        for i in random:
            if (reading := readings[i]).kind == "forward":
                expected = reading.expected.reshape(-1)[places[i]]
                slack = _LOOSE * (reading.after > earliest)
                faults += [(reading, why) for why in _outlying(expected, np.array(samples[i]), slack)][:1]
            elif (
                reading.kind != "buffer-update"
                and not reading.expected.any()
                and all(one.any() for one in samples[i])
            ):
                faults.append((reading, f"In the reference {reading.what} is zero, and in the port never."))
        verdicts = judged(steady, lambda nudge: [])
        is_right = not faults and not any(verdict.wrong for verdict in verdicts)
        if (not random) if seems_steady and more == _FEW_RUNS else is_right:
            break
    return Spread(verdicts, faults, bool(random))


def _sampled(size: int) -> Array:
    if size <= _STRETCHES**2:
        return np.arange(size)
    starts = np.linspace(0, size - _STRETCHES, _STRETCHES).astype(np.int64)
    return np.asarray(starts[:, None] + np.arange(_STRETCHES)).reshape(-1)


def _outlying(expected: Array, samples: Array, slack: float) -> Iterator[str]:
    runs = np.vstack([expected, samples])
    is_finite = np.isfinite(runs)
    runs = np.where(is_finite, runs, 0)
    centre = runs.mean(0)
    # In standard deviations of each element. One that varies only by rounding counts for nothing.
    scores = (runs - centre) / (runs.std(0) + 1e-3 * np.abs(centre) + np.finfo(np.float32).tiny)
    statistics = {
        "share of NaN and infinities": ~is_finite,
        "share of zeros": runs == 0,
        "mean": scores,
        "size": scores * np.sign(centre),
        "spread": np.abs(scores),
        "variance": scores**2,
        "noise between neighbouring elements": np.abs(np.diff(scores, append=scores[:, :1])),
    }
    for name, values in statistics.items():
        recorded, *others = values.mean(1)
        margin = _DEVIATIONS * np.std(others) + slack + 2 / expected.size
        if abs(recorded - np.mean(others)) > margin and not min(others) <= recorded <= max(others):
            side = "lower" if recorded > others[0] else "higher"
            yield f"In all of {len(others)} runs, the {name} is {side} than the reference's"
