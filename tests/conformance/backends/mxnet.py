from contextlib import contextmanager

import mxnet as mx
import numpy as np
import pytest

import gradsmith as gs
from gradsmith.frameworks.mxnet import portable
from gradsmith.frameworks.mxnet.extension import interpreted, library, steps
from tests.conformance.backend import Backend, Model, Outcome, Step, assert_same, is_float


@contextmanager
def only(path):
    """Fails if anything is computed on another path. `path` is "kernels" or "portable".

    Off the kernels, the extension may serve only the rules that built-in operators cannot express.
    """
    strayed, obstacles = [], []

    def watch(patch, module, name, is_allowed=lambda: False):
        original = getattr(module, name)

        def watched(*args):
            # Noted and not raised, since some of these are called from C++.
            strayed.extend([] if is_allowed() else [name])
            return original(*args)

        patch.setattr(module, name, watched)

    with pytest.MonkeyPatch.context() as patch, gs.config(kernels=path == "kernels"):
        if path == "kernels":
            watch(patch, portable, "call")
            watch(patch, interpreted, "step")
        else:
            obstacle = portable.obstacle
            patch.setattr(
                portable, "obstacle", lambda call: obstacles.append(obstacle(call)) or obstacles[-1]
            )
            watch(patch, steps, "_kernel")
            for name in ("on_arrays", "on_symbols"):
                watch(patch, library, name, lambda: obstacles and obstacles[-1])
        yield
    assert not strayed, f"an op left the {path} path"


class Calling(mx.gluon.HybridBlock):
    """Any function of tensors, as a block that can be hybridized."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def hybrid_forward(self, F, *tensors):
        return self.function(*tensors)


class MXNet(Backend):
    dtypes = ("float16", "float32", "float64")
    second_order = False

    def __init__(self, path, hybridized):
        self.name = f"mxnet-{path}-{'hybridized' if hybridized else 'eager'}"
        self.path, self.eager = path, not hybridized
        # Built-in operators multiply `dy` by a whole slope, so a gradient's factors come in another order.
        self.rounds_each_step = path == "kernels"
        self.catalogue = self.scans = self.eager
        self.random_ops = 16 if hybridized else 48
        if path == "kernels":
            self.sizes = (1, 7, 15, 16, 17, 31, 32, 33, 63, 64, 65, 130, 1025, 8191, 8193, 40_001)

    def tensor(self, array):
        # Unless asked for NumPy's shapes, MXNet gives a scalar one axis.
        return mx.nd.array(np.array(array, order="C", ndmin=0 if mx.is_np_shape() else 1), dtype=array.dtype)

    def array(self, tensor):
        return None if tensor is None else tensor.asnumpy()

    def seed(self, seed):
        mx.random.seed(seed)

    def run(self, op, *inputs, dy=None, **options):
        arrays = {position: x for position, x in enumerate(inputs) if isinstance(x, np.ndarray)}

        def function(*tensors):
            return op(
                *{**dict(enumerate(inputs)), **dict(zip(arrays, tensors, strict=True))}.values(), **options
            )

        # MXNet has no 0-d or empty arrays unless asked.
        with mx.np_shape(any(not x.ndim or not x.size for x in arrays.values())), only(self.path):
            tensors = {position: self.tensor(x) for position, x in arrays.items()}
            floats = [position for position in arrays if is_float(arrays[position])]
            for position in floats:
                tensors[position].attach_grad()
                # A gradient that is never written must not pass for zeros.
                tensors[position].grad[:] = np.nan
            block = Calling(function)
            block.hybridize(not self.eager)
            upstream = None if dy is None else self.tensor(dy)
            with mx.autograd.record():
                y = block(*tensors.values())
            if floats:
                y.backward(upstream)
            for position in floats:
                assert_same(self.array(tensors[position]), arrays[position])
            if dy is not None:
                assert_same(self.array(upstream), dy)
            gradients = (self.array(tensors[i].grad) if i in floats else None for i in range(len(inputs)))
            return Outcome(self.array(y), tuple(gradients))

    def layer(self, op, **arguments):
        return MXNetModel(self, gs.mxnet.Layer(op, **arguments))


class MXNetModel(Model):
    def __init__(self, backend, layer):
        self.backend, self.layer, self.parent = backend, layer, mx.gluon.nn.HybridSequential()
        self.parent.add(layer)
        self.parent.initialize()
        self.parent.hybridize(not backend.eager)
        self.training = True

    def step(self, x, dy=None):
        backend = self.backend
        tensor = backend.tensor(x)
        tensor.attach_grad()
        with only(backend.path):
            with mx.autograd.record(self.training):
                y = self.parent(tensor)
            y.backward(None if dy is None else backend.tensor(dy), train_mode=self.training)
        learned = {name: one for name, one in self.layer._reg_params.items() if one.grad_req != "null"}
        gradients = {name: backend.array(parameter.grad()) for name, parameter in learned.items()}
        return Step(backend.array(y), backend.array(tensor.grad), gradients)

    def train(self, mode):
        self.training = mode

    def checkpoint(self, folder):
        self.parent.save_parameters(str(folder / "state.params"))
        state = mx.nd.load(str(folder / "state.params"))
        return {name.rpartition(".")[2]: self.backend.array(value) for name, value in state.items()}


BACKENDS = [MXNet(path, hybridized) for path in ("kernels", "portable") for hybridized in (False, True)]
