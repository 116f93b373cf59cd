"""Scans, reductions and several results in each of torch's modes."""

import copy
import io
import pickle
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gradsmith as gs
from gradsmith.frameworks.torch.fused import launch
from tests.conformance.backends.torch import only
from tests.frameworks.coupled import leaky
from tests.frameworks.torch.coupled.subjects import (
    PAIR,
    REDUCTION,
    SCAN,
    assert_same_under,
    each,
    inputs,
    leaky_in_torch,
    loss_of,
    step,
)
from tests.frameworks.torch.test_compile import _fresh_compiler, compiled  # noqa: F401
from tests.frameworks.torch.test_kernels import fenced


@gs.op
def centred(x, w):
    """One reduction along rows, which the kernels take."""
    return (x - gs.mean(x)) * w


@gs.op
def scaled(x, w):
    return x * w / gs.amax(abs(x), group=4)


@gs.op
def by_channel(x, w):
    return (x - gs.mean(x, (0, 1))) * w + gs.amax(x, None)


def twice(function):
    def second(*tensors):
        first = torch.autograd.grad(loss_of(function)(*tensors), tensors, create_graph=True)
        return torch.autograd.grad(loss_of(lambda: first)(), tensors)

    return second


def dual(function):
    def tangents(x, w):
        with forward_ad.dual_level():
            results = function(forward_ad.make_dual(x, x.cos()), forward_ad.make_dual(w, w.cos()))
            return [forward_ad.unpack_dual(result).tangent for result in results]

    return tangents


def batched(function, in_dims):
    def run(*tensors):
        pairs = zip(tensors, in_dims, strict=True)
        stacked = [one if axis is None else torch.stack([one, one.sin()], axis) for one, axis in pairs]
        return vmap(function, in_dims)(*stacked), vmap(grad(loss_of(function), (0, 1)), in_dims)(*stacked)

    return run


def under(context):
    def transform(function):
        def run(*tensors):
            with context():
                return step(function, *tensors)

        return run

    return transform


TRANSFORMS = {
    "double backward": twice,
    "forward AD": dual,
    "jacfwd": lambda function: jacfwd(function, (0, 1)),
    "jacrev": lambda function: jacrev(function, (0, 1)),
    "hessian": lambda function: hessian(loss_of(function), 1),
    "batched gradients": lambda function: (
        lambda *tensors: torch.autograd.functional.jacobian(function, tensors, vectorize=True)
    ),
    "vmap of data": partial(batched, in_dims=(2, None)),
    "vmap of weights": partial(batched, in_dims=(None, 0)),
    "checkpoint": lambda function: partial(step, partial(checkpoint, function, use_reentrant=False)),
    "saved on cpu": under(torch.autograd.graph.save_on_cpu),
    "dispatch mode": under(lambda: FlopCounterMode(display=False)),
    "inference": torch.inference_mode(),
}


@each()
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(subject, name):
    assert_same_under(TRANSFORMS[name], subject)


@each()
def test_a_reentrant_checkpoint(subject):
    tensors = inputs()
    loss_of(partial(checkpoint, subject.ours, use_reentrant=True))(*tensors).backward()
    assert_close([one.grad for one in tensors], step(subject.theirs, *tensors)[-2:])


@each()
def test_results_and_gradients_may_be_modified(subject):
    def modified(function):
        return partial(step, lambda *tensors: [result.mul_(2) for result in function(*tensors)])

    theirs = subject._replace(theirs=lambda *tensors: [result * 1 for result in subject.theirs(*tensors)])
    assert_same_under(modified, theirs)


@pytest.mark.parametrize("group", [2, 3, 4, 2**40])
@pytest.mark.parametrize("axis", [0, -1])
def test_the_sums_of_groups_may_be_modified_on_the_portable_path(axis, group):
    op, (x, _) = gs.op(lambda x: gs.sum(x, axis, group=group)), inputs(4, 4)
    expected = torch.cat([run.sum(axis, True).expand_as(run) for run in x.split(group, axis)], axis) + x
    for mode in (gs.config(kernels=False), FlopCounterMode(display=False)):
        with mode:
            assert_close(op(x).add_(x), expected)


def test_a_last_state_is_no_view():
    x, w = inputs()
    assert not SCAN.ours(x, w)[1].detach_().requires_grad
    with torch.no_grad():
        _, state = SCAN.ours(x, w)
    assert state.add_(w).requires_grad


def test_batched_gradients_of_halves_that_are_computed_in_float64():
    x, w = inputs(3, dtype=torch.float16)[0], inputs(3)[1]
    jacobian = partial(torch.autograd.functional.jacobian, lambda x: PAIR.ours(x, w)[0], x)
    expected = w.cos().diag().half()
    assert_close(jacobian(vectorize=True), expected)
    assert_close(jacobian(vectorize=True, strategy="forward-mode"), expected)


@each()
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_are_computed_in_float32_under_autocast_too(subject, dtype):
    x, w = inputs(3, 6, 37, dtype=dtype)[0], inputs(37, dtype=torch.float32)[1]
    wide = x.detach().float().requires_grad_()
    with torch.autocast("cpu", dtype):
        y = subject.ours(x, w)[0]
        found = y, *torch.autograd.grad(y, (x, w), x.detach())
    exact = subject.theirs(wide, w)[0]
    dx, dw = torch.autograd.grad(exact, (wide, w), wide.detach())
    assert_close(found[:2], (exact.to(dtype), dx.to(dtype)))
    assert_close(found[2], dw, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("op", [partial(leaky, axis=0), leaky, partial(leaky, axis=-1), centred, by_channel])
def test_layouts_change_nothing(op):
    x, w = inputs(3, 5, 4, 6)
    function = lambda *tensors: [op(*tensors)]  # noqa: E731
    with gs.config(kernels=False):
        expected = step(function, x, w)
    last = x.contiguous(memory_format=torch.channels_last)
    assert op(last, w).is_contiguous(memory_format=torch.channels_last)
    for laid_out in (last, torch.stack([x, x], -1)[..., 0], x.mT.contiguous().mT):
        assert_close(step(function, laid_out, w), expected)
    assert_close(step(function, x[:1].expand(x.shape), w), step(function, x[:1].repeat(3, 1, 1, 1), w))


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("op", [leaky, partial(leaky, axis=-1), centred, scaled, by_channel])
def test_kernels_stay_inside_every_buffer(op, dtype, at_end, monkeypatch):
    def inside(tensor):
        return fenced(tensor.shape, tensor.stride(), dtype, at_end).copy_(tensor.detach()).requires_grad_()

    def run(x, w):
        y = op(x, w)
        return y, *torch.autograd.grad(y, (x, w), x.detach())

    monkeypatch.setattr(launch, "empty_on_cpu", lambda *layout: fenced(*layout, at_end))
    for shape in ((2, 3, 3), (3, 2, 7), (2, 5, 17), (2, 35, 33), (2, 3, 1100)):
        tensors = [*map(inside, inputs(*shape, dtype=dtype))]
        with only("kernels"):
            found = run(*tensors)
        with gs.config(kernels=False):
            assert_close(found, run(*tensors), rtol=2e-3, atol=2e-3)


@each()
@pytest.mark.parametrize("mode", [FakeTensorMode, partial(torch.device, "meta")], ids=["fake", "meta"])
def test_tensors_without_data(subject, mode):
    expected = [one.shape for one in step(subject.theirs, *inputs())]
    with mode():
        tensors = [torch.empty(shape, requires_grad=True) for shape in ((2, 4, 5), (5,))]
        assert [one.shape for one in step(subject.ours, *tensors)] == expected


class TestCompile:
    @each()
    def test_one_graph_serves_every_size(self, subject):
        counter = CompileCounterWithBackend("aot_eager")
        run = compiled(subject.ours, counter, dynamic=True)
        for shape in ((2, 4, 5), (3, 9, 7), (6, 30, 11)):
            with only("kernels") if subject is SCAN and shape[1] > 4 else nullcontext():
                found = step(run, *inputs(*shape))
            assert_close(found, step(subject.theirs, *inputs(*shape)))
        assert counter.frame_count == 1

    def test_a_scan_is_not_unrolled(self):
        from functorch.compile import make_boxed_func
        from torch._dynamo.backends.common import aot_autograd

        def sizes_at(length):
            def count(graph, _):
                sizes.append(len(graph.graph.nodes))
                return make_boxed_func(graph)

            sizes = []
            torch.compiler.reset()
            step(compiled(SCAN.ours, aot_autograd(fw_compiler=count)), *inputs(2, length, 5))
            return sizes

        assert sizes_at(3) == sizes_at(300) != []

    def test_inductor_with_channels_last_and_a_carried_state(self):
        def function(x, w):
            first, v = leaky(x * 2, w, return_state=True)
            return first + 1, leaky(x, w, v)

        x, w = inputs(2, 3, 4, 5)
        x = x.contiguous(memory_format=torch.channels_last)
        assert_close(step(compiled(function, "inductor"), x, w), step(function, x, w))

    @each()
    def test_transforms_inside(self, subject):
        transform = partial(batched, in_dims=(0, None))
        assert_close(compiled(transform(subject.ours))(*inputs()), transform(subject.theirs)(*inputs()))

    def test_a_layer_and_an_annealed_option(self):
        scan = gs.scan(lambda x, w, v=gs.State(0.0), *, gain=1.0: (v * w + x * gain,) * 2)
        layer, counter = (
            gs.torch.Layer(scan, w=gs.Param(0.5, shape=5, axis=-1)),
            CompileCounterWithBackend("aot_eager"),
        )
        run, x = compiled(layer, counter), inputs(dtype=torch.float32)[0]
        for gain in (1.0, 0.5, 0.25, 0.125):
            layer.gain = gain
            assert_close(*(step(lambda x, w, one=one: [one(x)], x, layer.w) for one in (run, layer)))
        assert counter.frame_count <= 2


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, w):
        return self.function(x, w)


RECORDERS = {
    "export": lambda function, tensors: torch.export.export(Calling(function), tensors).module(),
    "jit.trace": lambda function, tensors: torch.jit.trace(Calling(function), tensors),
    # From torch 2.14, the default table removes `detach`.
    "make_fx": lambda function, tensors: make_fx(Calling(function), decomposition_table={})(*tensors),
    "functionalize": lambda function, tensors: torch.func.functionalize(function),
}
if not hasattr(torch.jit, "trace"):  # torch 2.16 removed it.
    del RECORDERS["jit.trace"]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", RECORDERS)
class TestRecorded:
    def test_a_scan_is_refused(self, name):
        with pytest.raises(gs.GradsmithError, match=r"`leaky` cannot be exported.*\n.*`leaky.step`"):
            RECORDERS[name](SCAN.ours, inputs())(*inputs())

    @each(REDUCTION, PAIR)
    @pytest.mark.filterwarnings("ignore:The gradient of `normed` flows through a reduction")
    def test_values_are_right_and_gradients_are_right_or_nan(self, name, subject):
        *values, dx, dw = step(RECORDERS[name](subject.ours, inputs()), *inputs())
        expected = step(subject.theirs, *inputs())
        assert_close((*values, dw), (*expected[:-2], expected[-1]))
        assert dx.isnan().all() if subject is REDUCTION else torch.allclose(dx, expected[-2])

    def test_a_smooth_reduction_keeps_its_gradient(self, name):
        found = step(RECORDERS[name](lambda x, w: (centred(x, w),), inputs()), *inputs())
        assert_close(found, step(lambda x, w: [(x - x.mean(-1, keepdim=True)) * w], *inputs()))


@pytest.mark.parametrize("op", [centred, scaled])
@pytest.mark.filterwarnings("ignore:The gradient of `scaled` flows through a reduction")
def test_a_recorded_reduction_serves_other_sizes(op):
    x, w = inputs(2, 3, 8)
    free = torch.export.Dim.AUTO
    exported = torch.export.export(Calling(op), (x, w), dynamic_shapes=({0: free, 2: free}, {0: free}))
    graphs = [exported.module()]
    if "jit.trace" in RECORDERS:
        with pytest.warns(torch.jit.TracerWarning):
            graphs.append(torch.jit.trace(Calling(op), (x, w)))
    for recorded in graphs:
        assert_close(recorded(*inputs(5, 3, 12)), op(*inputs(5, 3, 12)))


@each()
def test_fx_keeps_the_op_whole(subject):
    assert_close(
        step(torch.fx.symbolic_trace(Calling(subject.ours)), *inputs()), step(subject.theirs, *inputs())
    )


class TestLayer:
    def layer(self):
        w, v = gs.Param([0.5, -1, 2, 0.25, 1], axis=-1), gs.Param([0.5, -0.5], axis=0)
        return gs.torch.Layer(leaky, w=w, v=v, return_state=True).double()

    def assert_works(self, layer, run=None):
        x = inputs()[0]
        expected = step(lambda x, w, v: leaky_in_torch(x, w, v[:, None]), x, layer.w, layer.v)
        assert_close(step(lambda x, w, v: (run or layer)(x), x, layer.w, layer.v), expected)

    def test_it_survives_copies_and_files(self):
        layer, file = self.layer(), io.BytesIO()
        self.assert_works(layer)
        torch.save(layer, file)
        file.seek(0)
        with torch.serialization.safe_globals([gs.torch.Layer, leaky]):
            loaded = torch.load(file, weights_only=True)
        for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), loaded):
            self.assert_works(other)
        assert list(layer.state_dict()) == ["w", "v"]
        assert pickle.loads(pickle.dumps(gs.torch.Layer(leaky.step))).op is leaky.step

    def test_a_state_in_the_call_takes_the_place_of_the_bound_one(self):
        layer, x = self.layer(), inputs()[0]
        assert_close(layer(x[:, 2:], v=layer(x[:, :2])[1])[1], layer(x)[1])

    def test_a_first_state_of_one_element_serves_a_plain_sequence(self):
        layer = gs.torch.Layer(gs.ops.linear_recurrence, a=2, h=gs.Param([1.0]))
        with gs.config(kernels=False):
            assert layer(torch.zeros(3)).tolist() == [2, 4, 8]

    def test_fx_traces_through_it(self):
        layer = self.layer()
        self.assert_works(layer, torch.fx.symbolic_trace(layer))
