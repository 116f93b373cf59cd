from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch

import gradsmith as gs
from gradsmith.frameworks.torch import portable
from gradsmith.frameworks.torch.fused import launch
from tests.conformance.backend import Backend, Model, Outcome, Step, assert_same, is_float
from tests.frameworks.torch.nodes import using_node


@contextmanager
def only(path):
    """Fails if anything is computed on the other path. `path` is "kernels" or "portable"."""

    def forbidden(*args, **kwargs):
        pytest.fail(f"an op left the {path} path")

    with pytest.MonkeyPatch.context() as patch, gs.config(kernels=path == "kernels"):
        patch.setattr(*((portable, "evaluate") if path == "kernels" else (launch, "step")), forbidden)
        yield


class Torch(Backend):
    sizes = (1, 7, 15, 16, 17, 31, 32, 33, 63, 64, 65, 130, 1025, 8191, 8193, 40_001)

    def __init__(self, path):
        self.name, self.path, self.long_scans = f"torch-{path}", path, path == "kernels"

    def setting(self):
        """Around each test."""
        return using_node(False)

    def tensor(self, array):
        dtype = getattr(torch, array.dtype.name)
        if not array.size:
            return torch.empty(array.shape, dtype=dtype)
        strides = [stride // array.itemsize for stride in array.strides]
        extent = 1 + sum((size - 1) * stride for size, stride in zip(array.shape, strides, strict=True))
        memory = np.lib.stride_tricks.as_strided(array, (extent,), (array.itemsize,)).copy()
        return torch.from_numpy(memory.view(np.uint8)).view(dtype).as_strided(array.shape, strides)

    def array(self, tensor):
        if tensor is None:
            return None
        name = str(tensor.dtype).removeprefix("torch.")
        return tensor.detach().cpu().double().numpy().astype(name)

    def seed(self, seed):
        torch.manual_seed(seed)

    def on_path(self, inputs):
        """An empty tensor leaves a kernel nothing to do."""
        return only(self.path) if all(np.size(value) for value in inputs) else nullcontext()

    def call(self, op, *inputs, **options):
        return op(*inputs, **options)

    def run(self, op, *inputs, dy=None, **options):
        given = [
            self.tensor(x).requires_grad_(is_float(x)) if isinstance(x, np.ndarray) else x for x in inputs
        ]
        upstream = None if dy is None else self.tensor(dy)
        with self.on_path(inputs):
            y = self.call(op, *given, **options)
            if y.requires_grad:
                (y.sum() if dy is None else y).backward(upstream)
        for tensor, array in zip((*given, upstream), (*inputs, dy), strict=True):
            if is_float(array):
                assert_same(self.array(tensor), array)
        return Outcome(self.array(y), tuple(self.array(getattr(x, "grad", None)) for x in given))

    def second_derivative(self, op, x, *others):
        x, *others = (self.tensor(one).requires_grad_() for one in (x, *others))
        with gs.config(kernels=self.path == "kernels"):
            first, *_ = torch.autograd.grad(op(x, *others).sum(), (x, *others), create_graph=True)
            # Adding zero gives even a constant gradient a history.
            (second,) = torch.autograd.grad((first + (x - x.detach()) * 0).sum(), x)
        return self.array(second)

    def layer(self, op, **arguments):
        return TorchModel(self, gs.torch.Layer(op, **arguments))

    def wrap(self, module):
        return module


class Transformed(Torch):
    """The general path, which every transform, compiler and tensor subclass takes."""

    sizes = Backend.sizes
    layers = eager = False
    forward_mode = True

    def __init__(self):
        self.name, self.path = "torch-func", "portable"

    def run(self, op, *inputs, dy=None, **options):
        given = [self.tensor(x) if isinstance(x, np.ndarray) else x for x in inputs]
        floats = {position: given[position] for position, x in enumerate(inputs) if is_float(x)}
        if not floats:
            return super().run(op, *inputs, dy=dy, **options)
        y, pullback = torch.func.vjp(
            lambda some: op(*{**dict(enumerate(given)), **some}.values(), **options), floats
        )
        (gradients,) = pullback(torch.ones_like(y) if dy is None else self.tensor(dy))
        for position, tensor in floats.items():
            assert_same(self.array(tensor), inputs[position])
        return Outcome(self.array(y), tuple(self.array(gradients.get(i)) for i in range(len(inputs))))

    def second_derivative(self, op, x, *others):
        first = torch.func.grad(lambda inputs: op(*inputs).sum())
        second = torch.func.grad(lambda inputs: first(inputs)[0].sum())
        return self.array(second([*map(self.tensor, (x, *others))])[0])

    def tangent(self, op, inputs, directions):
        return self.array(
            torch.func.jvp(op, *(tuple(map(torch.tensor, some)) for some in (inputs, directions)))[1]
        )


class Compiled(Torch):
    """Through Dynamo and AOTAutograd. Inductor would take seconds for every graph."""

    sizes = (33,)
    random_ops = 12
    long_scans = True
    eager = second_order = catalogue = False

    def __init__(self):
        self.name, self.path = "torch-compile", "portable"

    def call(self, op, *inputs, **options):
        return self.wrap(lambda *inputs: op(*inputs, **options))(*inputs)

    def on_path(self, inputs):
        return nullcontext()

    def wrap(self, module):
        # Each op needs a graph, and Dynamo keeps only a few for one piece of code.
        torch.compiler.reset()
        return torch.compile(module, fullgraph=True, backend="aot_eager")


class TorchModel(Model):
    def __init__(self, backend, layer):
        self.backend, self.layer, self.parent = backend, layer, torch.nn.Sequential(layer)
        self.called = backend.wrap(self.parent)

    def step(self, x, dy=None):
        backend = self.backend
        self.parent.zero_grad()
        tensor = backend.tensor(x).requires_grad_()
        with backend.on_path([x]):
            y = self.called(tensor)
            y.backward(torch.ones_like(y) if dy is None else backend.tensor(dy))
        parameters = {name: backend.array(value.grad) for name, value in self.layer.named_parameters()}
        return Step(backend.array(y), backend.array(tensor.grad), parameters)

    def train(self, mode):
        self.parent.train(mode)

    def checkpoint(self, folder):
        torch.save(self.parent.state_dict(), folder / "state.pt")
        state = torch.load(folder / "state.pt")
        return {name.rpartition(".")[2]: self.backend.array(value) for name, value in state.items()}


BACKENDS = [Torch("kernels"), Torch("portable"), Transformed(), Compiled()]
