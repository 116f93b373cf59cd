"""The grouping of findings by cause: one mistake in a class shows at every layer of that class."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from gradsmith.tools.report import SEVERITIES, Finding
from gradsmith.tools.report.finding import listed

# Beside errors, more entries for notes than this become one.
_MOST_NOTES = 2


class Caused(NamedTuple):
    """A finding, and a key that is equal for all findings of the same cause."""

    finding: Finding
    cause: Hashable


def grouped(found: Iterable[Caused]) -> list[list[Finding]]:
    """The findings of each cause. Both the groups and their findings start with the most severe."""
    groups: dict[Hashable, list[Finding]] = {}
    for finding, cause in sorted(found, key=lambda one: SEVERITIES.index(one.finding.severity)):
        groups.setdefault(cause, []).append(finding)
    return list(groups.values())


def entries(groups: Sequence[Sequence[Finding]]) -> list[Finding]:
    """What is printed: one finding for each cause, which names the places that share it."""
    notes = [group for group in groups if group[0].severity == "note"]
    if len(notes) <= _MOST_NOTES or groups[0][0].severity != "error":
        return [*map(_entry, groups)]
    counts = Counter(finding.code for group in notes for finding in group)
    message = f"Also {', '.join(f'{count} of `{code}`' for code, count in counts.items())}."
    fix = "They are in `.findings` and the JSON form, and are printed once the errors are mended."
    rest = Finding("others", "note", f"{counts.total()} places", message, fix)
    return [*map(_entry, groups[: -len(notes)]), rest]


def _entry(group: Sequence[Finding]) -> Finding:
    first = group[0]
    by_code: dict[str, dict[str, None]] = {}
    for finding in group[1:]:
        if (finding.code, finding.where) != (first.code, first.where):
            by_code.setdefault(finding.code, {})[finding.where] = None
    lines = [
        f"{'The same' if code == first.code else f'It also explains `{code}`'} at {listed([*places])}."
        for code, places in by_code.items()
    ]
    return replace(first, message="\n".join([first.message, *lines]))
