"""Finds the kernels that a call would run on a GPU, so that they can be compiled without one."""

import re
import tempfile
from contextlib import contextmanager

import torch
import triton

import gradsmith as gs
from tests.conformance.catalogue import RECORDS
from tests.kernels.gpu import examples
from tests.kernels.gpu.interpreter import interpreted

CAPABILITIES = (80, 90)
CATALOGUE = (*RECORDS, "stochastic_round")
SHAPE = (2, 16, 8, 8)
# For the inputs after the first: their shape, and the memory format of the data.
LAYOUTS = {
    "full": (SHAPE, torch.contiguous_format),
    "scalar": ((1,), torch.contiguous_format),
    "channels": ((16, 1, 1), torch.contiguous_format),
    "channels last": ((16, 1, 1), torch.channels_last),
}
# Scans and reductions: the op, the shapes of its inputs, and its options.
FORMS = {
    "scan": (examples.neuron, [(3, 2, 16), (16,)], {}),
    "scan over the last axis": (examples.neuron, [(2, 5, 3), (1,)], {"axis": -1}),
    "rows": (examples.normalised(), [(3, 256), (256,)], {}),
    "longest rows": (examples.normalised(), [(2, 16_384), (16_384,)], {}),
    "groups": (examples.quantised(group=32), [(2, 1024), (2, 1)], {}),
    "odd groups": (examples.normalised(group=48), [(2, 100), (1,)], {}),
    "whole tensor": (examples.quantised(None), [(20_000,), (1,)], {}),
    "columns": (examples.normalised(0), [(40, 32), (32,)], {}),
    "channels": (examples.quantised((0, 2)), [(2, 3, 64), (3, 1)], {}),
    # The rest of the catalogue. Each input after the first has a value for each column.
    **{
        name: (op, [(4, 256), *[(256,)] * (len(op._definition.signature.inputs) - 1)], {})
        for name in gs.ops.__all__
        if (op := getattr(gs.ops, name)) and not any(name == record.split()[0] for record in CATALOGUE)
    },
}


def kernels_of(op, *inputs, **options):
    """Forward's, and then backward's."""
    with interpreted() as log:
        y = op(*inputs, **options)
        if y.requires_grad:
            y.backward(torch.ones_like(y))
    return list(dict.fromkeys(log.started))


def catalogue_kernels(name, dtype, layouts=tuple(LAYOUTS)):
    others, options = (RECORDS[name].others, dict(RECORDS[name].options)) if name in RECORDS else ((), {})
    kernels = []
    for shape, memory_format in (LAYOUTS[layout] for layout in layouts[: None if others else 1]):
        x = torch.ones(SHAPE, dtype=dtype).contiguous(memory_format=memory_format)
        inputs = [x, *(torch.ones(shape, dtype=dtype) for _ in others)]
        op = getattr(gs.ops, name.split()[0])
        kernels += kernels_of(op, *(tensor.requires_grad_() for tensor in inputs), **options)
    return list(dict.fromkeys(kernels))


def form_kernels(name, dtype):
    op, shapes, options = FORMS[name]
    return kernels_of(
        op, *(torch.ones(shape, dtype=dtype, requires_grad=True) for shape in shapes), **options
    )


def instructions(compiled):
    """The names of the instructions in its PTX, such as "div.rn.f32"."""
    return set(re.findall(r"^\s*(?:@!?%p\d+\s+)?([a-z][\w:]*(?:\.[\w:]+)+)\s", compiled.asm["ptx"], re.M))


def check(kernel, capability):
    compiled = kernel.compile(capability)
    assert compiled.asm["cubin"].startswith(b"\x7fELF")
    assert f".target sm_{capability}" in compiled.asm["ptx"]
    assert ".extern .func" not in compiled.asm["ptx"], "a function was not linked"
    assert not any(name.startswith(("atom.", "red.")) for name in instructions(compiled))
    return compiled


@contextmanager
def empty_cache():
    """So that everything really is compiled, and nothing is left in the user's own cache."""
    with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder
        yield
