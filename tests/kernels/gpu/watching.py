"""Tells which Triton kernels ran, in the interpreter or on a GPU, and checks each launch's arguments."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

from gradsmith.frameworks.torch import portable
from gradsmith.frameworks.torch.fused import gpu, gpu_probe, launch
from gradsmith.kernels.gpu.kernel import Kernel


class Log:
    def __init__(self):
        self.loaded = []
        self.started = []  # a kernel for each launch, other than a probe's
        self.is_probing = False


# A kernel outlives the block in which it was loaded, and reports to whichever is open.
_open_logs = []


def check_arguments(parameters, arguments):
    """The compiler is promised these types and alignments. Without them a GPU reads garbage, or faults."""
    for parameter, argument in zip(parameters, arguments, strict=True):
        if parameter.is_pointer:
            assert argument.dtype == getattr(torch, parameter.dtype), parameter
        elif parameter.dtype.startswith("int"):
            assert type(argument) is int, parameter
            assert 0 < argument <= np.iinfo(parameter.dtype).max, parameter
        else:
            assert type(argument) is float, parameter
        if parameter.is_aligned:
            assert (argument.data_ptr() if parameter.is_pointer else argument) % 16 == 0, parameter


def _logged(kernel, run):
    def logged(*arguments):
        check_arguments(kernel.text.parameters, arguments)
        if _open_logs and not _open_logs[-1].is_probing:
            _open_logs[-1].started.append(kernel)
        run(*arguments)

    return logged


@contextmanager
def watching(*, may_go_portable=False):
    """Yields a Log. Fails if a CPU kernel is prepared, or anything but the probe goes portable."""
    log, load, mismatch, evaluate = Log(), Kernel.load, gpu_probe.mismatch, portable.evaluate

    def logged_load(kernel):
        log.loaded.append(kernel)
        start = load(kernel)
        return lambda programs: _logged(kernel, start(programs))

    def probe(*arguments):
        log.is_probing = True
        try:
            return mismatch(*arguments)
        finally:
            log.is_probing = False

    def evaluate_in_probe(*arguments):
        if not (log.is_probing or may_go_portable):
            pytest.fail("an op left the Triton path")
        return evaluate(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Kernel, "load", logged_load)
        patch.setattr(gpu_probe, "mismatch", probe)
        patch.setattr(portable, "evaluate", evaluate_in_probe)
        patch.setattr(launch, "step", lambda *arguments: pytest.fail("an op took a CPU kernel"))
        patch.setattr(gpu, "_warned", set())
        _open_logs.append(log)
        try:
            yield log
        finally:
            _open_logs.pop()


def require_gpu():
    if not torch.cuda.is_available():
        raise pytest.UsageError(
            f"These tests need an NVIDIA GPU, and torch {torch.__version__} sees none.\n"
            f"Run them on a machine with a GPU and a CUDA build of torch. `make test` needs neither."
        )
