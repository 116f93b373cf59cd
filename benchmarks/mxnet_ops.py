"""Forward plus backward in MXNet, beside a Python CustomOp and the nearest built-in operator.

Run it in MXNet's environment: `.venv-mxnet/bin/python -m benchmarks.mxnet_ops`.
"""

import warnings

import mxnet as mx
import numpy as np

import gradsmith as gs
from benchmarks import timing

SHAPES = {"1K": (4, 16, 4, 4), "1M": (16, 64, 32, 32)}


class HandWrittenRBF(mx.operator.CustomOp):
    """On MXNet's own operators, and with the saved result: a CustomOp's best case."""

    def forward(self, is_train, req, in_data, out_data, aux):
        self.assign(out_data[0], req[0], mx.nd.exp(mx.nd.negative(mx.nd.square(in_data[0]))))

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], out_grad[0] * out_data[0] * in_data[0] * -2)


@mx.operator.register("hand_written_rbf")
class HandWrittenRBFProperties(mx.operator.CustomOpProp):
    def create_operator(self, ctx, shapes, dtypes):
        return HandWrittenRBF()


class Block(mx.gluon.HybridBlock):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def hybrid_forward(self, F, x, gamma):
        return self.function(F, x, gamma)


def portable_rbf(F, x, gamma):
    with gs.config(kernels=False):
        return gs.ops.rbf(x)


def built_in(name):
    return lambda F, x, gamma: F.LeakyReLU(x, *[gamma] * (name == "prelu"), act_type=name)


def ours(name):
    return lambda F, x, gamma: gs.mxnet.LeakyReLU(x, gamma, act_type=name)


# For each op: our version, then its peers. A peer that is another function has that function's name.
CASES = {
    "rbf": {
        "gradsmith": ours("rbf"),
        "CustomOp": lambda F, x, gamma: F.Custom(x, op_type="hand_written_rbf"),
        "portable path": portable_rbf,
        "built-in elu": built_in("elu"),
    },
    **{name: {"gradsmith": ours(name), "built-in": built_in(name)} for name in ("leaky", "prelu", "gelu")},
}


def stepper(function, shape, hybridized):
    random = np.random.default_rng(0)
    x, dy = (mx.nd.array(random.standard_normal(shape)) for _ in range(2))
    gamma = mx.nd.full(shape[1], 0.25)
    x.attach_grad()
    gamma.attach_grad()
    block = Block(function)
    block.hybridize(hybridized, static_alloc=True, static_shape=True)

    def step():
        with mx.autograd.record():
            y = block(x, gamma)
        y.backward(dy)
        mx.nd.waitall()
        return y, x.grad, gamma.grad

    return step


def rows(op, size, hybridized):
    steps = {name: stepper(function, SHAPES[size], hybridized) for name, function in CASES[op].items()}
    results = {
        name: [array.asnumpy() for array in step()] for name, step in steps.items() if name != "built-in elu"
    }
    timing.assert_agree(results, atol=1e-3)
    times = timing.measure(steps, rounds=41 if op == "rbf" else 9)
    own = times.pop("gradsmith")
    mode = "hybridized" if hybridized else "eager"
    return [
        (op, size, mode, own, name, peer, f"{peer.median / own.median:.1f}x") for name, peer in times.items()
    ]


def main():
    # Only prelu reads `gamma`.
    warnings.filterwarnings("ignore", "The 1-th input to HybridBlock is not used")
    table = [
        row
        for op in CASES
        for size in SHAPES
        for hybridized in (False, True)
        for row in rows(op, size, hybridized)
    ]
    columns = ("op", "elements", "mode", "gradsmith", "peer", "its time", "speed-up")
    timing.show(f"Forward + backward, float32, MXNet {mx.__version__}", columns, table)


if __name__ == "__main__":
    main()
