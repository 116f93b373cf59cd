"""Two gloo processes on loopback, started once by torchrun. The checks themselves are in ranks.py."""

import os
import socket
import subprocess
import sys

import pytest

from tests.frameworks.torch import ranks
from tests.processes import ROOT


@pytest.fixture(scope="module")
def output():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    result = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address, ranks.__file__],
        env={
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "src")]),
            "GLOO_SOCKET_IFNAME": loopback,
        },
        capture_output=True,
        text=True,
        timeout=300,
    )
    return result.stdout + result.stderr


@pytest.mark.parametrize("check", [check.__name__ for check in ranks.CHECKS])
def test_on_two_ranks(check, output):
    assert f"passed: {check}\n" in output, output
