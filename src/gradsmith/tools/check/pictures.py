"""The curves on a check's page: the value, the rule and finite differences, along one element."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gradsmith.adapters.models import Array
from gradsmith.tools.check.findings import CODES, Findings, Spot, element
from gradsmith.tools.check.lines import Lines
from gradsmith.tools.check.probes import Probes
from gradsmith.tools.check.runs import Failure, Probe
from gradsmith.tools.report import SEVERITIES, chart
from gradsmith.tools.report.chart import Series
from gradsmith.tools.report.layout import Figure

_MOST_PICTURES = 3
# An elementwise subject gives all its points in one call. Any other takes four calls for each.
_POINTS = {True: 241, False: 15}
_OF_VALUES = {"nonfinite-value", "value-mismatch"}
# With these, each point where the rule and the slope differ is a failing one.
_OF_SLOPES = {"wrong-grad", "opposes-value", "ignores-grad"}


class Picture(NamedTuple):
    """The curves along one element, as numbers."""

    title: str
    caption: str
    xs: Array
    values: Array
    rule: Array
    slopes: Array
    bad_values: Array
    bad_rule: Array

    def figure(self, prefix: str = "") -> Figure:
        xs, bad_values, bad_rule = self.xs, self.bad_values, self.bad_rule
        values = [
            Series("value", xs, self.values),
            Series("fails", xs[bad_values], self.values[bad_values], "bad"),
        ]
        gradients = [
            Series("finite differences", xs, self.slopes, "wide"),
            Series("rule", xs, self.rule, "gradient"),
            Series("fails", xs[bad_rule], self.rule[bad_rule], "bad"),
        ]
        charts = [chart.lines("Value", values), chart.lines("Gradient", gradients)]
        return Figure(prefix + self.title, chart.row(charts, self.caption))


def of(probes: Probes, findings: Findings) -> Iterator[Picture]:
    """A picture for each input with a finding at some element, and one for the data."""
    subject, spots = probes.subject, dict[int, Spot | None]()
    for slot, code in sorted(findings.spots, key=lambda key: SEVERITIES.index(CODES[key[1]])):
        spots.setdefault(slot, findings.spots[slot, code])
    if subject.data in subject.wanted and subject.slots[subject.data].example.size:
        spots.setdefault(subject.data, None)
    for slot, spot in (
        list(spots.items())[:_MOST_PICTURES] if probes.precise and not probes.is_unrepeatable else ()
    ):
        probe, _, at = spot or (probes.wide or subject.example, slot, 0)
        here, example = float(probe.arrays[slot].flat[at]), subject.slots[slot].example
        reach = max(3.0, 1.25 * abs(here)) if slot == subject.data else 0.9 * abs(here) or 1.0
        middle = 0.0 if slot == subject.data else here
        codes = {code for where, code in findings.spots if where == slot}
        # The second range is for a subject that refuses the first.
        for low, high in ((middle - reach, middle + reach), (example.min(), example.max())):
            xs = np.linspace(low, high, _POINTS[slot in probe.wide])
            xs = np.sort(np.append(xs, here)) if spot else xs
            try:
                yield _picture(probes, Spot(probe, slot, at), xs, codes, (xs == here) & bool(spot))
                break
            except Failure:
                continue


def _picture(probes: Probes, spot: Spot, xs: Array, codes: set[str], is_spot: Array) -> Picture:
    subject, (probe, slot, at) = probes.subject, spot
    # Without its manner of use, and with every lane like the one of the spot.
    probe = Probe(probe.arrays, probe.dtype, probe.wide)
    if is_wide := slot in probe.wide:
        shape = probe.arrays[slot].shape
        for other, array in enumerate(probe.arrays):
            if subject.slots[other].is_float and array.size:
                fits = all(a in (1, b) for a, b in zip(array.shape[::-1], shape[::-1], strict=False))
                lane = np.broadcast_to(array, shape).flat[at] if fits and array.ndim <= len(shape) else None
                probe = probe if lane is None else probe.replacing(other, np.full(array.shape, lane))
    elements = np.arange(xs.size) if is_wide else np.array([at])
    precise = Lines(subject, probe._replace(dtype=probes.precise), slot, elements)
    given = Lines(subject, probe, slot, elements)
    step, rows = 1e-3 * np.maximum(np.abs(xs), 0.1), []
    for part in [slice(None)] if is_wide else [slice(i, i + 1) for i in range(xs.size)]:
        if is_wide:
            subject.run(given.moved(xs))
        around = [precise.value(xs[part] + side * step[part]) for side in (-1, 0, 1)]
        rows.append([*around, given.value(xs) if is_wide else around[1], given.gradient(xs[part])])
    below, centre, above, values, rule = np.concatenate(rows, axis=1)
    left, right = (centre - below) / step, (above - centre) / step
    # Across a jump or a kink there is no slope.
    slopes = np.where(np.abs(right - left) <= 0.1 * np.abs(right + left) + 0.01, (left + right) / 2, np.nan)
    bad_rule = (np.abs(rule - slopes) > 0.02 * np.abs(slopes) + 1e-3) & bool(codes & _OF_SLOPES)
    if "opposes-value" in codes:
        bad_rule &= (rule * slopes <= 0) & (
            (slopes != 0) | (rule * (values[-1] - values[0]) < 0) & ~np.any(np.nan_to_num(slopes))
        )
    bad_rule |= ~np.isfinite(rule) & ("nonfinite-grad" in codes) & np.isfinite(values)
    bad_values = ~np.isfinite(values) & np.isfinite(below + above) & ("nonfinite-value" in codes)
    caption = "For dy = 1." if is_wide else "The value is the change in a random weighted sum of the results."
    caption += " The other inputs stay fixed." * (len(subject.slots) > 1)
    return Picture(
        f"Along {element(subject, probe, slot, at)}",
        caption,
        *(xs, values, rule, slopes),
        bad_values | (is_spot & bool(codes & _OF_VALUES)),
        bad_rule | (is_spot & bool(codes - _OF_VALUES)),
    )
