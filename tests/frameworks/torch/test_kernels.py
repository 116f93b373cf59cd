"""The fused CPU kernels on torch tensors. `only("kernels")` fails a test whose op goes portable."""

import ctypes
import gc
import itertools
import mmap
import sys
import weakref

import mpmath
import numpy as np
import pytest
import torch

import gradsmith as gs
from gradsmith.frameworks.torch.eager import calls as eager
from gradsmith.frameworks.torch.eager import native
from gradsmith.frameworks.torch.fused import launch, steps, threads
from gradsmith.kernels import cpu
from gradsmith.kernels.cpu import kernel, target
from tests.conformance.backends.torch import only
from tests.frameworks.torch.nodes import both_ways
from tests.kernels.cpu.harness import unloadable_kernels
from tests.processes import run_python

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def fresh_prelu():
    """An op for which nothing has been compiled."""
    return gs.op(lambda x, weight, *, gain=1.0: gain * gs.where(x > 0, x, weight * x))


def check_prelu(op, x, weight, dy):
    """With small integers, for which every sum is exact in any order."""
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = op(x, weight)
    actual = (y, *torch.autograd.grad(y, (x, weight), dy))
    wide_x, wide_weight = (tensor.detach().double().requires_grad_() for tensor in (x, weight))
    wide = torch.where(wide_x > 0, wide_x, wide_weight * wide_x)
    expected = (wide, *torch.autograd.grad(wide, (wide_x, wide_weight), dy.double()))
    for one, other in zip(actual, expected, strict=True):
        assert torch.equal(one, other.to(one.dtype))
    return actual


def integers(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@pytest.fixture
def compiled(monkeypatch):
    """Grows by one for each kernel that is compiled."""
    modules, load = [], target.load
    monkeypatch.setattr(
        target, "load", lambda module, machine: modules.append(module) or load(module, machine)
    )
    return modules


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@both_ways
def test_usual_layouts_need_no_copy_and_no_separate_sum(dtype, layout, monkeypatch):
    for step in ("expand", "reduce"):
        monkeypatch.setattr(
            steps.Steps, step, lambda *args: pytest.fail("a copy or a sum outside the kernel")
        )
    for shape in ((3, 5, 7, 9), (16, 48, 12, 11)):
        x = integers(*shape, dtype=dtype).contiguous(memory_format=layout)
        per_axis = [[size if i == axis else 1 for i, size in enumerate(shape)] for axis in range(4)]
        for weight, dy in itertools.product(
            [(), *per_axis], (x.flip(0), torch.ones((), dtype=dtype).expand(shape))
        ):
            with only("kernels"):
                y, dx, _ = check_prelu(gs.ops.prelu, x, integers(*weight), dy)
            assert y.stride() == dx.stride() == x.stride()


@both_ways
def test_other_layouts_give_the_same_answer():
    x = integers(6, 8, 10, 12)
    for view in (x[::2], x[..., 1::3], x.transpose(0, 3), x[:, :1].expand(6, 8, 10, 12), x[1:, 1:, 1:, 1:]):
        a, _, c, d = view.shape
        for weight in ((a, 1, 1, d), (c, d), (a, 1, c, 1), tuple(view.shape)):
            with only("kernels"):
                check_prelu(
                    gs.ops.prelu, view, integers(*weight), integers(*view.shape[::-1]).permute(3, 2, 1, 0)
                )


@both_ways
def test_options_and_shapes_compile_nothing(compiled):
    op = fresh_prelu()
    for step, size in enumerate((40, 33, 1000, 100_000)):
        x = torch.ones(size, requires_grad=True)
        op(x, 0.1 * step + 0.1, gain=step).sum().backward()
        assert x.grad[-1] == step
        assert len(compiled) == 2


@both_ways
def test_config_switches_kernels_off_inside_its_block(compiled):
    op, x = fresh_prelu(), torch.ones(4)
    with gs.config(kernels=False):
        op(x, 1.0)
        assert "portable, because kernels are switched off" in op.explain(x, 1.0)
    assert compiled == []
    assert "fused CPU kernels" in op.explain(x, 1.0)
    op(x, 1.0)
    assert len(compiled) == 1


def test_without_kernels_or_llvmlite_the_answer_is_the_same():
    code = """
        import sys
        if sys.argv[1] == "missing":
            sys.modules["llvmlite"] = None
        import torch, gradsmith as gs
        x = torch.tensor([-2, 0.5], requires_grad=True)
        gs.ops.sign_ste(x).sum().backward()
        print(x.grad.tolist(), gs.ops.sign_ste.explain(x).splitlines()[-1].strip())
        """
    assert run_python(code, "missing").startswith("[0.0, 1.0] portable, because llvmlite cannot be used")
    assert run_python(code, "off", env={"GRADSMITH_KERNELS": "0"}).startswith(
        "[0.0, 1.0] portable, because kernels"
    )


def test_a_kernel_that_cannot_be_loaded_warns_once_and_goes_portable(monkeypatch):
    monkeypatch.setattr(cpu, "_warned", set())
    monkeypatch.setattr(target, "undefined_symbols", lambda code: {"roundevenf"})
    with pytest.warns(UserWarning, match="portable path.*roundevenf") as caught:
        check_prelu(fresh_prelu(), integers(40), integers(1), integers(40))
    assert len(caught) == 1


def test_a_long_op_goes_portable():
    @gs.op
    def long(x):
        for _ in range(kernel.COST_LIMIT // 20):
            x = gs.sin(x)
        return x

    assert "too long for a kernel" in long.explain(torch.zeros(3))
    assert long(torch.zeros(3)).tolist() == [0, 0, 0]


@pytest.mark.parametrize("count", [1, 2, 3, 7])
@both_ways
def test_any_number_of_threads_gives_the_same_answer(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        for shape, weight in (((200_003,), ()), ((67, 31, 101), (31, 1)), ((6001, 37), (37,))):
            with only("kernels"):
                check_prelu(gs.ops.prelu, integers(*shape), integers(*weight), integers(*shape).flip(0))
    finally:
        torch.set_num_threads(before)


def test_kernels_use_the_pool_of_torch_or_say_that_they_run_serially(monkeypatch):
    op, x = fresh_prelu(), integers(200_003)
    assert "on torch's thread pool" in op.explain(x, x)
    monkeypatch.setattr(threads, "pool", lambda: None)
    assert "run serially" in op.explain(x, x)
    with only("kernels"):
        check_prelu(op, x, integers(), x)


def test_sums_are_repeatable_and_at_least_as_accurate_as_torchs():
    x = torch.rand(1 << 22, generator=torch.Generator().manual_seed(0))
    scale = torch.ones((), requires_grad=True)
    with only("kernels"):
        y = gs.op(lambda x, scale: x * scale)(x, scale).sum()
        sums = {torch.autograd.grad(y, scale, retain_graph=True)[0].item() for _ in range(5)}
    exact = x.double().sum().item()
    assert len(sums) == 1
    assert abs(sums.pop() - exact) <= abs(x.sum().item() - exact)


def forbid(address, size):
    if sys.platform == "win32":
        no_access = 1
        assert ctypes.windll.kernel32.VirtualProtect(address, size, no_access, ctypes.byref(ctypes.c_ulong()))
    else:
        assert ctypes.CDLL(None).mprotect(address, size, 0) == 0


def fenced(shape, strides, dtype, at_end):
    """A dense tensor that starts or ends at a page that faults when it is touched."""
    size, page = int(np.prod(shape)) * dtype.itemsize, mmap.PAGESIZE
    length = -(-size // page) * page
    memory = mmap.mmap(-1, length + 2 * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for fence in (start, start + page + length):
        forbid(ctypes.c_void_p(fence), ctypes.c_size_t(page))
    offset = page + (length - size) * at_end
    flat = torch.frombuffer(memory, dtype=dtype, count=size // dtype.itemsize, offset=offset)
    return torch.empty(0, dtype=dtype).set_(flat.untyped_storage(), 0, shape, strides)


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_kernels_stay_inside_every_buffer(dtype, at_end, monkeypatch):
    def inside(tensor):
        return fenced(tensor.shape, tensor.stride(), tensor.dtype, at_end).copy_(tensor)

    monkeypatch.setattr(native, "MODULE", None)  # It allocates by itself.
    monkeypatch.setattr(launch, "empty_on_cpu", lambda *layout: fenced(*layout, at_end))
    shapes = [(1, size) for size in (1, 7, 8, 9, 15, 17, 31, 32, 33, 65)] + [(3, 33), (5, 3), (3, 40_001)]
    for shape in shapes:
        x = inside(integers(*shape, dtype=dtype))
        with only("kernels"):
            for weight in ((), (shape[0], 1), shape[1:]):
                check_prelu(gs.ops.prelu, x, inside(integers(*weight, dtype=dtype)), x)
            (dx,) = torch.autograd.grad(gs.ops.sign_ste(x.requires_grad_()), x, x.detach())
        assert torch.equal(dx, torch.where(x.abs() <= 1, x, 0))


@both_ways
def test_a_freed_storage_is_refused():
    x = torch.ones(100, requires_grad=True) * 2
    y = gs.ops.rbf(x)
    x.untyped_storage().resize_(8)
    for run in (y.sum().backward, lambda: gs.ops.rbf(x)):
        with pytest.raises(gs.GradsmithError, match="larger than its storage"):
            run()


@pytest.mark.parametrize("op", [gs.ops.sign_ste, gs.ops.rbf])
@both_ways
def test_a_hook_that_shortens_a_saved_tensor_is_refused(op):
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor[:2].clone(), lambda tensor: tensor):
        y = op(torch.ones(100, requires_grad=True))
    with pytest.raises(gs.GradsmithError, match="hook must keep shapes"):
        y.sum().backward()


@both_ways
def test_a_kernel_that_cannot_load_affects_only_its_own_graph():
    x, square = torch.ones(3, requires_grad=True), gs.op(lambda x: x * x)
    y = square(x)
    with unloadable_kernels(), pytest.warns(UserWarning, match="takes the portable path.*outside symbols"):
        y.sum().backward()
    assert x.grad.tolist() == [2, 2, 2]
    assert "Backward is portable, because its kernel could not be loaded" in square.explain(x)
    with only("kernels"):
        square(x)
        gs.op(lambda x: x * 3)(x).sum().backward()


@both_ways
def test_a_negated_view_is_read_as_negated():
    assert gs.ops.sign_ste(torch.tensor([1j, -1j]).conj().imag).tolist() == [-1, 1]


# The basic functions have their own tests beside the kernels' maths.
COMPOSITES = {
    "rsqrt": lambda x: 1 / mpmath.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + mpmath.exp(-x)),
    "softplus": lambda x: mpmath.log1p(mpmath.exp(x)),
}


@pytest.mark.parametrize(("dtype", "limit"), [(np.float32, 4), (np.float64, 8)])
@pytest.mark.parametrize("name", COMPOSITES)
def test_composite_functions_are_within_a_few_ulp(name, dtype, limit):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    anywhere = 2 ** random.uniform(info.minexp - info.nmant, info.maxexp - 1, 500) * random.choice(
        [-1, 1], 500
    )
    x = np.concatenate([anywhere, random.uniform(-20, 20, 1500), random.uniform(0.75 * info.minexp, 0, 500)])
    x = (abs(x) if name == "rsqrt" else x).astype(dtype)
    with only("kernels"):
        y = gs.op(lambda x: getattr(gs, name)(x))(torch.from_numpy(x)).tolist()
    with mpmath.workprec(120):
        exact = [COMPOSITES[name](mpmath.mpf(point)) for point in x.tolist()]
        errors = [abs(a - b) / float(np.spacing(dtype(float(b)))) for a, b in zip(y, exact, strict=True)]
    assert max(errors) <= limit


@both_ways
def test_a_call_like_a_recent_one_is_still_guarded():
    """Each of these has the size of the one before it, and differs in one other way."""
    base = torch.linspace(-2, 2, 36).view(6, 6)
    negated = torch.complex(base, base).conj().imag
    shifted = torch.cat([base, base])[6:]
    op = fresh_prelu()
    for x in (
        base,
        base.T,
        base.double(),
        base.view(4, 9),
        shifted,
        negated._neg_view(),
        negated,
        base.int(),
    ):
        for weight in (0.5, torch.tensor(0.25), 2, torch.full_like(x, 3)):
            assert torch.equal(op(x, weight).double(), torch.where(x > 0, x, weight * x).double())
    assert op(base.clone().requires_grad_(), 0.5).requires_grad
    assert not op(base, 0.5).requires_grad
    assert torch.equal(op(base, base), torch.where(base > 0, base, base * base))


@both_ways
def test_a_backward_like_a_recent_one_is_still_guarded():
    x = torch.linspace(-2, 2, 36).view(6, 6).requires_grad_()
    y, base = gs.ops.sign_ste(x), integers(6, 6)
    for dy in (base, base.T, base, base._neg_view(), base, base[:1].expand(6, 6)):
        assert torch.equal(torch.autograd.grad(y, x, dy, retain_graph=True)[0], dy * (x.abs() <= 1))


@both_ways
def test_a_straight_through_gradient_is_not_copied_unless_the_caller_gets_it():
    x, dy = torch.ones(4, requires_grad=True), torch.ones(4)
    assert torch.autograd.grad(gs.ops.round_ste(x), x, dy)[0].data_ptr() == dy.data_ptr()
    assert gs.ops.round_ste.vjp(dy, x.detach())[0].data_ptr() != dy.data_ptr()
    gs.ops.round_ste(x).backward(dy)
    gs.ops.round_ste(x).backward(dy)
    assert (x.grad.tolist(), dy.tolist()) == ([2] * 4, [1] * 4)


@both_ways
def test_shapes_that_never_repeat_keep_a_bounded_number_of_routes(compiled):
    op = fresh_prelu()
    for size in range(2, 600):
        op(torch.ones(size), 0.5)
    cache = vars(op._definition.bind((1.0, 1.0), {})[0].caches[eager._Routes])
    assert max(len(value) for value in cache.values() if isinstance(value, dict)) <= 256
    assert len(compiled) == 1


@both_ways
def test_a_full_cache_frees_its_oldest_route_without_the_garbage_collector():
    op = fresh_prelu()
    routes = op._definition.bind((1.0, 1.0), {})[0].caches[eager._Routes].of_calls
    made = []
    gc.disable()
    try:
        for size in range(2, 300):
            op(torch.ones(size, requires_grad=True), 0.5).sum().backward()
            made.append(weakref.ref([*routes.values()][-1]))
        assert [route() is not None for route in made] == [False] * 42 + [True] * 256
    finally:
        gc.enable()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("group", [16, 32, 64])
def test_each_of_many_short_groups_keeps_its_own_statistics(group, dtype):
    """A kernel takes such groups four at a time, and one by one in a last block that they do not fill."""
    x = torch.randint(-9999, 9999, (7, 320), generator=torch.Generator().manual_seed(0)).to(dtype)
    x[1, 70] = torch.nan

    @gs.op
    def statistics(x):
        return gs.sum(x, group=group), gs.amax(x, group=group), gs.amax(abs(x), group=group)

    with only("kernels"):
        found = [one.view(-1, group) for one in statistics(x)]
    runs = x.view(-1, group)
    expected = [one[:, None].expand_as(runs) for one in (runs.sum(1), runs.amax(1), runs.abs().amax(1))]
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("name", ["x", "weight"])
@both_ways
def test_a_nested_tensor_is_refused_after_a_dense_one_of_its_size(name):
    dense = {"x": torch.ones(2, 3), "weight": torch.ones(2, 3)}
    gs.ops.prelu(**dense)
    with pytest.raises(gs.GradsmithError, match=f"`{name}` of `prelu` is a nested tensor"):
        gs.ops.prelu(**{**dense, name: torch.nested.nested_tensor(list(dense[name]))})
