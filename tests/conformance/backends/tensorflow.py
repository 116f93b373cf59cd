import numpy as np
import tensorflow as tf

from tests.conformance.backend import Backend, Outcome, assert_same, is_float


class TensorFlow(Backend):
    name = "tensorflow"
    layers = False
    flushes_denormals = True
    random_ops = 24

    def tensor(self, array):
        return tf.constant(array)

    def array(self, tensor):
        return None if tensor is None else np.asarray(tensor.numpy())

    def seed(self, seed):
        tf.random.set_seed(seed)

    def staged(self, function, tensors, identity):
        return function

    def run(self, op, *inputs, dy=None, **options):
        positions = [position for position, x in enumerate(inputs) if isinstance(x, np.ndarray)]
        arrays = [*(inputs[position] for position in positions), *([] if dy is None else [dy])]

        def both(*tensors):
            given = {**dict(enumerate(inputs)), **dict(zip(positions, tensors, strict=False))}
            floats = {position: given[position] for position in positions if is_float(inputs[position])}
            with tf.GradientTape() as tape:
                tape.watch(floats)
                y = op(*given.values(), **options)
            return y, tape.gradient(y, floats, None if dy is None else tensors[-1]) if floats else {}

        numbers = [None if isinstance(x, np.ndarray) else x for x in inputs]
        tensors = [self.tensor(array) for array in arrays]
        y, gradients = self.staged(both, tensors, (op, numbers, options))(*tensors)
        for tensor, array in zip(tensors, arrays, strict=True):
            assert_same(self.array(tensor), array)
        return Outcome(self.array(y), tuple(self.array(gradients.get(i)) for i in range(len(inputs))))

    def second_derivative(self, op, x, *others):
        def second(x, *others):
            with tf.GradientTape() as outer:
                outer.watch([x, *others])
                with tf.GradientTape() as inner:
                    inner.watch([x, *others])
                    y = op(x, *others)
                first = inner.gradient(y, [x, *others])[0]
            return outer.gradient(first, x, unconnected_gradients="zero")

        tensors = [*map(self.tensor, (x, *others))]
        return self.array(self.staged(second, tensors, op)(*tensors))


class Function(TensorFlow):
    """A graph that knows no size, for Grappler to rewrite."""

    name = "tensorflow-function"
    eager = catalogue = fixed_sizes = xla = False
    random_ops = 16

    def __init__(self):
        self.latest = None, None

    def staged(self, function, tensors, identity):
        # Each new graph would start its noise from the seed again, so the same call reuses the last one.
        signature = [tf.TensorSpec([None] * tensor.shape.rank, tensor.dtype) for tensor in tensors]
        if self.latest[0] != (identity, signature):
            graph = tf.function(function, input_signature=signature, jit_compile=self.xla, autograph=False)
            self.latest = (identity, signature), graph
        return self.latest[1]


class Xla(Function):
    name = "tensorflow-xla"
    xla = long_scans = True
    rounds_each_step = reseeds = False


BACKENDS = [TensorFlow(), Function(), Xla()]
