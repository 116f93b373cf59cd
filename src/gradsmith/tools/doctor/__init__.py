"""`gradsmith doctor`: what is installed, and whether ops give right answers in it."""

import importlib.metadata
import importlib.util
import json
import platform
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gradsmith.errors import where_offered
from gradsmith.kernels import cpu
from gradsmith.language.config import KERNELS_OFF, kernels_enabled
from gradsmith.language.kinds import FRAMEWORKS
from gradsmith.tools.doctor.self_test import FAILED, MARK, Row
from gradsmith.tools.report import Finding, Report
from gradsmith.tools.report.layout import Table

_SECONDS = 300


class Diagnosis(Report):
    """The report of `gradsmith doctor`: a row for each part, and an error for each that fails."""

    def __init__(self, rows: Sequence[Row]):
        self._rows = rows
        fix = "Check that this version is one that gradsmith's extra asks for, and that it works by itself."
        self.findings = [
            Finding("self-test", "error", row.part, row.detail, fix) for row in rows if row.outcome == FAILED
        ]

    def _title(self) -> str:
        return (
            f"gradsmith {_version('gradsmith')} on Python {platform.python_version()}, {platform.machine()}"
        )

    def _tables(self) -> Sequence[Table]:
        return [Table("Found", ("part", "version", "self-test", "detail"), self._rows, text_columns=4)]

    def _data(self) -> dict[str, Any]:
        return {"parts": [row._asdict() for row in self._rows]}


def diagnose() -> Diagnosis:
    # A process each, since a broken framework may crash or hang on import.
    with ThreadPoolExecutor(2) as pool:
        found = pool.map(examined, dict.fromkeys(FRAMEWORKS.values()))
        return Diagnosis([_kernels(), *(row for rows in found for row in rows)])


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return ""


def _kernels() -> Row:
    reason = cpu.unavailable() if kernels_enabled() else KERNELS_OFF
    if reason is not None:
        return Row("CPU kernels", _version("llvmlite"), "", f"not used: {reason}")
    from gradsmith.kernels.cpu.target import host

    return Row("CPU kernels", _version("llvmlite"), "", f"llvmlite, compiling for {host().cpu}")


def examined(name: str) -> list[Row]:
    """The rows of one framework's self-test."""
    if importlib.util.find_spec(name) is None:
        return [Row(name, "", "", f"not installed; it is the extra `{name}`{where_offered(name)}")]
    # With this process's path, since `-c` would let a file in the current folder hide a package.
    code = f"import sys; sys.path[:] = sys.argv[2:]; import {Row.__module__} as one; one.main(sys.argv[1])"
    try:
        result = subprocess.run(
            [sys.executable, "-c", code, name, *sys.path],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return [Row(name, _version(name), FAILED, f"no answer in {_SECONDS} s")]
    lines = [line.removeprefix(MARK) for line in result.stdout.splitlines() if line.startswith(MARK)]
    rows = [Row(*json.loads(line)) for line in lines]
    if result.returncode:
        last_line = result.stderr.strip().rpartition("\n")[2]
        rows.append(Row(name, _version(name), FAILED, last_line or f"exit status {result.returncode}"))
    return rows
