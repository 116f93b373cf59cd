"""Runs Python in a fresh process, in either environment."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent
MAIN_PYTHON = ROOT / ".venv" / "bin" / "python"
MXNET_PYTHON = ROOT / ".venv-mxnet" / "bin" / "python"


def run_python(code, *arguments, python=sys.executable, env=None, cwd=None, timeout=300):
    """What the code prints. It can import `tests`, and must succeed."""
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    result = subprocess.run(
        [python, "-c", textwrap.dedent(code), *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **(env or {})},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
