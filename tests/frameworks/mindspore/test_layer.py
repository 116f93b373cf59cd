"""`gs.mindspore.Layer` as a Cell."""

import copy
import pickle

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn, ops

import gradsmith as gs
from gradsmith.mindspore import Layer
from tests.conformance.backend import assert_close, assert_equal, f32
from tests.conformance.backends.mindspore import graph_mode
from tests.processes import ROOT


def compiled(layer):
    @ms.jit
    def value(x):
        return layer(x)

    return lambda x: value(Tensor(f32(x))).asnumpy()


@pytest.mark.parametrize("wrap", [lambda function: function, ms.jit], ids=["pynative", "jit"])
def test_calling_construct_keeps_the_rule(wrap):
    layer = Layer(gs.ops.lower_bound, bound=gs.Buffer([0.11]))

    def value(x):
        return layer.construct(x)

    dx = ops.GradOperation(sens_param=True)(wrap(value))(
        Tensor(f32([0.05, 0.05, 0.5])), Tensor(f32([-1, 1, 1]))
    )
    assert_equal(dx.asnumpy(), [-1, 0, 1])


def test_hooks_see_and_change_what_passes():
    layer, seen = Layer(gs.ops.sign_ste), []
    layer.register_forward_pre_hook(lambda cell, inputs: (inputs[0] + inputs[0],))
    layer.register_forward_hook(lambda cell, inputs, y: -y)
    layer.register_backward_hook(lambda cell, dxs, dys: seen.append(dxs[0].asnumpy().tolist()))
    y, dx = ms.value_and_grad(layer)(Tensor(f32([0.25, -0.75])))
    assert_equal(y.asnumpy(), [-1, 1])
    assert_equal(dx.asnumpy(), [-2, 0])
    assert seen == [[-1, 0]]


def test_a_subclass_in_graph_mode_uses_its_hook_and_a_parameter_assigned_later():
    class Doubled(Layer):
        def __init__(self):
            super().__init__(gs.ops.prelu)
            self.weight = ms.Parameter(Tensor(f32(0.25)))

        def construct(self, x):
            return super().construct(x + x)

    def negate(cell, inputs, y):
        return -y

    layer = Doubled()
    layer.register_forward_hook(negate)
    with graph_mode():
        assert_equal(layer(Tensor(f32([-2, 1]))).asnumpy(), [1, -2])


def test_a_layer_is_a_whole_net_in_graph_mode():
    layer, x = Layer(gs.ops.leaky_relu, slope=0.1), Tensor(np.array([-1.0]))
    with graph_mode():
        assert_equal(layer(x).asnumpy(), [-0.1])
        layer.slope = 1 / 3
        assert_equal(layer(x=x).asnumpy(), [-1 / 3])


def test_numbers_and_tensors_change_in_a_compiled_graph_and_nothing_else_does():
    op = gs.op(lambda x, a, b, c, *, d=1.0, e=1.0, power=1: (x + a + b + c + d + e) ** power)
    layer = Layer(op, a=1, b=gs.Param(1), c=gs.Buffer(1, persistent=False), e=gs.Buffer(1))
    value = compiled(layer)
    assert_equal(value([0]), [5])
    layer.a, layer.b, layer.c, layer.d, layer.e, layer.power = 10, Tensor(100.0), 1e3, 10_000, 1e5, 1
    assert_equal(value([0]), [111_110])
    for name, new in (("power", 2), ("d", None), ("b", ms.Parameter(Tensor(2.0))), ("op", gs.ops.rbf)):
        with pytest.raises(gs.GradsmithError, match=f"`{name}` of this `<lambda>` layer is fixed"):
            setattr(layer, name, new)
    with pytest.raises(gs.GradsmithError, match=r"`b` of `<lambda>` has the shape \(\)"):
        layer.b = Tensor(f32([1, 2]))
    assert_equal(layer(Tensor(f32([0]))).asnumpy(), [111_110])


def test_copies_have_state_of_their_own_in_one_graph():
    first = Layer(gs.ops.lower_bound, bound=gs.Buffer(1, persistent=False))
    second, third = copy.deepcopy(first), pickle.loads(pickle.dumps(first))
    second.bound, third.bound = 2, 3

    @ms.jit
    def values(x):
        return ops.concat([first(x), second(x), third(x)])

    assert_equal(values(Tensor(f32([0]))).asnumpy(), [1, 2, 3])


@pytest.mark.parametrize("wrap", [lambda function: function, ms.jit], ids=["pynative", "jit"])
def test_layers_pickled_by_the_first_release_still_work(wrap):
    net = pickle.loads((ROOT / "tests" / "fixtures" / "mindspore" / "layers-0.1.pkl").read_bytes())
    assert [repr(layer) for layer in net] == [
        "Layer(lower_bound, bound=Buffer(shape=()))",
        "Layer(prelu, weight=Param(shape=(2,), axis=1))",
        "Layer(leaky_relu, slope=0.5)",
        "Layer(upper_bound, bound=Buffer(shape=()))",
        "Layer(rrelu, lower=0.25, upper=0.75)",
    ]
    weights = net.trainable_params()

    def step(x):
        return ms.value_and_grad(net, 0, weights)(x)

    y, (dx, (dweight,)) = wrap(step)(Tensor(f32([[-5, -1], [1, 5]])))
    assert_equal(y.asnumpy(), [[-1.5, -0.75], [1, 4]])
    assert_equal(dx.asnumpy(), [[0, 0.75], [1, 1]])
    assert_equal(dweight.asnumpy(), [-0.75, -0.25])


def test_a_checkpoint_loads_into_a_new_layer(tmp_path):
    path = str(tmp_path / "state.ckpt")
    ms.save_checkpoint(nn.SequentialCell([Layer(gs.ops.prelu, weight=gs.Param([2, 3], axis=1))]), path)
    net = nn.SequentialCell([Layer(gs.ops.prelu, weight=gs.Param(0, shape=2, axis=1))])
    assert ms.load_param_into_net(net, ms.load_checkpoint(path)) == ([], [])
    assert_equal(net(Tensor(f32([[-1, -1]]))).asnumpy(), [[-2, -3]])
    assert repr(net[0]) == "Layer(prelu, weight=Param(shape=(2,), axis=1))"


def test_each_export_holds_standard_operators_and_the_present_options(tmp_path):
    bounded = Layer(gs.ops.lower_bound, bound=gs.Buffer(-3, persistent=False))
    net = nn.SequentialCell(
        [Layer(gs.ops.rrelu, upper=1.0), bounded, Layer(gs.ops.prelu, weight=gs.Param(2))]
    )
    x, path = Tensor(f32([-1, -100])), tmp_path / "net.mindir"
    for lower in (0.5, 0.0):
        net[0].lower = lower
        ms.export(net, x, file_name=str(path), file_format="MINDIR")
        assert b"gradsmith_run" not in path.read_bytes()
        assert_close(nn.GraphCell(ms.load(str(path)))(x).asnumpy(), [-1 - lower, -6])
