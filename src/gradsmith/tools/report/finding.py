"""The findings that reports are made of."""

from dataclasses import dataclass
from typing import Literal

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
