"""The findings that reports are made of."""

import difflib
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from gradsmith.errors import GradsmithError

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")


@dataclass(frozen=True)
class Finding:
    """One thing that a tool has to say. `code` and `severity` are for programs, and the rest for people."""

    code: str
    severity: Severity
    where: str
    message: str
    fix: str

    def __str__(self) -> str:
        return f"{self.severity} {self.code} at {self.where}: {self.message} {self.fix}".rstrip()


def codes_to_ignore(ignore: Iterable[str], known: Collection[str], tool: str) -> frozenset[str]:
    """A tool's argument `ignore`, checked."""
    listed = list(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [ignore]
    for code in listed:
        if not isinstance(code, str) or code not in known:
            close = difflib.get_close_matches(str(code), known, n=1)
            hint = f"Did you mean `{close[0]}`?" if close else f"The codes are {', '.join(known)}."
            raise GradsmithError(f"`ignore` has `{code}`, which is not a code of {tool}.\n{hint}")
    return frozenset(listed)


def listed(places: Sequence[str], most: int = 6) -> str:
    """The first few places, and a count of the rest."""
    more = len(places) - most
    return ", ".join(places) if more < 2 else f"{', '.join(places[:most])} and {more:,} more"


def entries(findings: Iterable[Finding], cause_of: Callable[[Finding], Hashable]) -> list[Finding]:
    """The entries that people are shown: one finding for each cause, with all its places."""
    groups: dict[Hashable, list[Finding]] = {}
    repeats: Counter[Finding] = Counter()
    for finding in findings:
        # A finding that has come before is a second event, and no further place of the first.
        groups.setdefault((finding.severity, finding.code, cause_of(finding), repeats[finding]), []).append(
            finding
        )
        repeats[finding] += 1
    return [_entry(group) for group in groups.values()]


def _entry(group: Sequence[Finding]) -> Finding:
    # The later messages lose their further lines, which quote the same code.
    first, *others = dict.fromkeys(finding.message for finding in group)
    lines = [message.partition("\n")[0] for message in others[:2]]
    lines += [f"And {len(others) - 2:,} more like these, in `.findings`."] * (len(others) > 2)
    head, *rest = first.split("\n")
    places = listed(list(dict.fromkeys(finding.where for finding in group)), 12)
    return replace(group[0], where=places, message="\n".join([head, *lines, *rest]))
