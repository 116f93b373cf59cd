from contextlib import ExitStack, contextmanager, nullcontext

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import gradsmith as gs
from gradsmith.frameworks.mindspore import fusing, portable
from tests.conformance.backend import Backend, Model, Outcome, Step, assert_same, is_float


@contextmanager
def only(path):
    """Fails if anything is computed on the other path. `path` is "kernels" or "portable"."""

    def forbidden(*args, **kwargs):
        pytest.fail(f"an op left the {path} path")

    with pytest.MonkeyPatch.context() as patch, gs.config(kernels=path == "kernels"):
        patch.setattr(*((portable, "function") if path == "kernels" else (fusing, "compiled")), forbidden)
        yield


@contextmanager
def graph_mode():
    ms.set_context(mode=ms.GRAPH_MODE)
    try:
        yield
    finally:
        ms.set_context(mode=ms.PYNATIVE_MODE)


# As text, because MindSpore 2.10 cannot differentiate a compiled function that takes `*args`. Not with
# `ms.vjp`, which runs forward twice in a graph, and so would draw twice.
WITH_GRADIENTS = """
def loss(dy, {names}):
    y = called({arguments}, **options)
    return (ops.cast(y, ms.float64) * ops.cast(dy, ms.float64)).sum(), y

def with_gradients(dy, {names}):
    return ms.value_and_grad(loss, positions, weights, True)(dy, {names})
"""


class MindSpore(Backend):
    # MindSpore's worker threads flush them, and its calling thread does not.
    flushes_denormals = True

    def __init__(self, mode, path, **abilities):
        self.name, self.mode, self.path = f"mindspore-{mode}-{path}", mode, path
        self.eager = self.scans = mode == "pynative"
        self.long_scans = self.eager and path == "kernels"
        vars(self).update(abilities)

    def tensor(self, array):
        """A permuted or expanded array becomes a view."""
        order = np.argsort([-stride for stride in array.strides], kind="stable")
        if array.dtype.name == "bfloat16":
            return ops.cast(ms.Tensor(np.array(array, np.float32, order="C")), ms.bfloat16)
        if not array.size or not array.ndim:
            return ms.Tensor(array)
        memory = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)].transpose(
            order
        )
        tensor = ms.Tensor(np.array(memory, order="C"))
        if list(order) != sorted(order):
            tensor = ops.transpose(tensor, tuple(np.argsort(order).tolist()))
        return tensor if tensor.shape == array.shape else ops.broadcast_to(tensor, array.shape)

    def upstream(self, dy):
        return self.tensor(np.ones((), np.float32) if dy is None else dy)

    def array(self, tensor):
        if tensor.dtype == ms.bfloat16:
            return ops.cast(tensor, ms.float32).asnumpy().astype("bfloat16")
        return tensor.asnumpy().copy()

    def seed(self, seed):
        ms.set_seed(seed)

    @contextmanager
    def running(self, inputs):
        with ExitStack() as stack:
            # An empty tensor leaves a kernel nothing to do.
            if all(np.size(value) for value in inputs):
                stack.enter_context(only(self.path))
            if self.mode == "graph":
                stack.enter_context(graph_mode())
            yield

    def with_gradients(self, called, inputs, options, weights=None):
        """A function of `dy` and the tensors among `inputs`. Numbers are constants."""
        arguments = {f"x{position}": x for position, x in enumerate(inputs)}
        names = [name for name, x in arguments.items() if isinstance(x, np.ndarray)]
        text = WITH_GRADIENTS.format(names=", ".join(names), arguments=", ".join(arguments))
        numbers = {name: x for name, x in arguments.items() if name not in names}
        positions = tuple(range(len(names) + 1))
        scope = {"called": called, "options": options, "weights": weights, "positions": positions}
        module = portable.load(text, {**scope, **numbers})
        if self.mode == "jit":
            return ms.jit(module.with_gradients)
        # GRAPH_MODE compiles what this returns. A Cell would cost a full garbage collection as well.
        with graph_mode() if self.mode == "graph" else nullcontext():
            return ms.value_and_grad(module.loss, positions, weights, True)

    def run(self, op, *inputs, dy=None, **options):
        arrays = [x for x in inputs if isinstance(x, np.ndarray)]
        given = [self.tensor(x) for x in arrays]
        upstream = self.upstream(dy)
        with self.running(inputs):
            (_, y), (_, *gradients) = self.with_gradients(op, inputs, options)(upstream, *given)
        for tensor, array in zip((*given, upstream), (*arrays, dy), strict=True):
            if is_float(array):
                assert_same(self.array(tensor), array)
        found = dict(
            zip((at for at, x in enumerate(inputs) if isinstance(x, np.ndarray)), gradients, strict=True)
        )
        return Outcome(
            self.array(y),
            tuple(self.array(found[at]) if is_float(x) else None for at, x in enumerate(inputs)),
        )

    def second_derivative(self, op, x, *others):
        if others:
            return self.second_of_two(op, x, *others)

        def second(x):
            return ms.grad(ms.grad(value))(x)

        def value(x):
            return op(x)

        with self.running([x]):
            return self.array((ms.jit(second) if self.mode == "jit" else second)(self.tensor(x)))

    def second_of_two(self, op, x, w):
        def value(x, w):
            return op(x, w)

        def first(x, w):
            return ms.grad(value, (0, 1))(x, w)[0]

        def second(x, w):
            return ms.grad(first, (0, 1))(x, w)[0]

        with self.running([x]):
            return self.array((ms.jit(second) if self.mode == "jit" else second)(*map(self.tensor, (x, w))))

    def layer(self, op, **arguments):
        return MindSporeModel(self, gs.mindspore.Layer(op, **arguments))


class MindSporeModel(Model):
    def __init__(self, backend, layer):
        self.backend, self.layer, self.parent = backend, layer, nn.SequentialCell([layer])
        weights = ms.ParameterTuple(self.parent.trainable_params())
        self.called = backend.with_gradients(self.parent, [np.zeros(1)], {}, weights)

    def step(self, x, dy=None):
        backend = self.backend
        given = (backend.upstream(dy), backend.tensor(x))
        with backend.running([x]):
            (_, y), ((_, dx), gradients) = self.called(*given)
        names = [parameter.name.rpartition(".")[2] for parameter in self.parent.trainable_params()]
        parameters = dict(zip(names, map(backend.array, gradients), strict=True))
        return Step(backend.array(y), backend.array(dx), parameters)

    def train(self, mode):
        self.parent.set_train(mode)

    def checkpoint(self, folder):
        ms.save_checkpoint(self.parent, str(folder / "state.ckpt"))
        state = ms.load_checkpoint(str(folder / "state.ckpt"))
        return {name.rpartition(".")[2]: self.backend.array(value) for name, value in state.items()}


# Compiling a graph takes a third of a second, so each compiled mode is paired with one path.
BACKENDS = [
    MindSpore("pynative", "kernels", random_ops=12, primitives=False, sizes=(1, 7, 31, 33, 130, 8193)),
    MindSpore("pynative", "portable", random_ops=24),
    MindSpore("graph", "portable", random_ops=6, catalogue=False),
    MindSpore("jit", "kernels", random_ops=6, catalogue=False, primitives=False),
]
