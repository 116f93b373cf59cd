"""The lines of a subject that its findings point to."""

from gradsmith.adapters.checking import Seen
from gradsmith.tools.check import source
from gradsmith.tools.check.runs import weights
from gradsmith.tools.check.subject import Subject


def rule_line(subject: Subject, seen: Seen | None = None) -> source.SourceLine | str:
    """The line that gives the gradient: in the only rule that there is, or else in forward."""
    if seen is None:
        run = subject.attempt(subject.example, weights)
        seen = run.seen if run else Seen()
    rules = [subject.opened.rule] if subject.opened.rule else [one for one in seen.rules if not is_ours(one)]
    lines = {source.returning(rule) for rule in rules}
    return (lines.pop() if len(lines) == 1 else None) or forward_line(subject)


def forward_line(subject: Subject) -> source.SourceLine | str:
    forward = subject.opened.forward
    return (None if is_ours(forward) else source.returning(forward)) or subject.name


def is_ours(function: object) -> bool:
    """Whether this is gradsmith's own code, which runs an op or a layer."""
    module = str(getattr(function, "__module__", ""))
    return module.startswith(("gradsmith.frameworks", "gradsmith.runtime", "gradsmith_generated"))
