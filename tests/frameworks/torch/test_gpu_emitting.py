"""`gs.emit(op, "triton")`, in the interpreter. tests/gpu runs the same class on a GPU."""

import ast
import re
from functools import partial

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import gradsmith as gs
from gradsmith.compiler.source import load_module
from gradsmith.kernels.gpu.text import OPTIONS
from tests.kernels.gpu.ahead_of_time import empty_cache
from tests.kernels.gpu.interpreter import interpret
from tests.tools.emit.results import ruled, with_decayed, with_nested_pairs


@gs.op
def bounded_product(x, weight):
    """Its backward has two stages, and both add to the gradient of `weight`."""
    return gs.ops.lower_bound(weight, 0.11) * x + weight


def emitted(op):
    return load_module(gs.emit(op, "triton"), {})


class TestEmitted:
    device = "cpu"

    @pytest.fixture(autouse=True)
    def _interpreted(self, monkeypatch):
        if self.device == "cpu":
            monkeypatch.setattr(triton.JITFunction, "__getitem__", lambda *start: partial(interpret, *start))

    def normal(self, shape, dtype=torch.float32):
        numbers = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
        return numbers.to(self.device, dtype).requires_grad_()

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
    @pytest.mark.parametrize(
        ("op", "others", "options"),
        [
            (gs.ops.sign_ste, [], {"clip": 0.5}),
            (gs.ops.rrelu, [], {"training": True}),
            (gs.ops.swiglu, [(3, 700)], {}),
            (gs.ops.lsq, [()], {"qmin": -4, "qmax": 3}),
            (bounded_product, [(700,)], {}),
            (bounded_product, [(3, 1)], {}),
        ],
    )
    def test_it_agrees_with_the_portable_path(self, op, others, options, dtype):
        inputs = [self.normal((700, 3), dtype).t(), *(self.normal(shape, dtype) for shape in others)]
        dy, results = self.normal((3, 700), dtype).detach().flip(1), []
        for function in (getattr(emitted(op), op.__name__), op):
            torch.manual_seed(0)
            with gs.config(kernels=False):
                y = function(*inputs, **options)
                results.append((y, *torch.autograd.grad(y, inputs, dy)))
        torch.testing.assert_close(*results)

    @pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
    @pytest.mark.parametrize(
        "op", [ruled, with_decayed, with_nested_pairs, gs.op(lambda x, w: (x, x * w), widen=True)]
    )
    def test_several_results(self, op, used):
        inputs, results = [self.normal((3, 70), torch.float16), self.normal((70,)).relu()], []
        for function in (getattr(emitted(op), op.__name__.replace("<lambda>", "lambda1")), op):
            with gs.config(kernels=False):
                ys = function(*inputs)
                loss = sum(ys[index].sum() * (index + 1) for index in used)
                results.append((*ys, *torch.autograd.grad(loss, inputs, materialize_grads=True)))
        torch.testing.assert_close(*results)

    def test_its_layer_saves_one_bit_an_element(self):
        x, saved = torch.tensor([-2.0, -1, 0, 0.5, 1, 2], device=self.device, requires_grad=True), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            y = emitted(gs.ops.sign_ste).SignSte()(x)
        y.sum().backward()
        assert (y.tolist(), x.grad.tolist()) == ([-1, -1, 1, 1, 1, 1], [0, 1, 1, 1, 1, 0])
        assert [bits.tolist() for bits in saved] == [[0b011110]]

    def test_numbers_integers_and_empty_tensors(self):
        prelu = emitted(gs.ops.prelu).prelu
        whole = torch.tensor([-2, 3], device=self.device)
        assert prelu(whole, 0.25).tolist() == prelu(whole, torch.tensor(0.25)).tolist() == [-0.5, 3]
        weight = self.normal((3,))
        prelu(self.normal((0, 3)), weight).sum().backward()
        assert weight.grad.tolist() == [0, 0, 0]

    def test_a_second_derivative_raises(self):
        x = self.normal((3,))
        (first,) = torch.autograd.grad(emitted(gs.ops.rbf).rbf(x).sum(), x, create_graph=True)
        with pytest.raises(NotImplementedError, match="first-order"):
            first.sum().backward()


def test_it_imports_no_gradsmith():
    nodes = ast.walk(ast.parse(gs.emit(gs.ops.lsq, "triton")))
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert "import triton" in imports
    assert not any("gradsmith" in line for line in imports)


def test_its_kernels_compile():
    module = vars(emitted(gs.ops.sign_ste))
    for kernel in (module["_sign_ste_forward_kernel"], module["_sign_ste_backward_kernel"]):
        types = {
            name: "*u8" if re.match("bit.*_ptr", name) else "*bf16" if name.endswith("_ptr") else "i32"
            for name in kernel.arg_names
        }
        source = ASTSource(kernel, {**types, "FLOAT": "constexpr"}, {"FLOAT": triton.language.float32})
        with empty_cache():
            assert triton.compile(source, GPUTarget("cuda", 80, 32), dict(OPTIONS)).asm["cubin"]


def test_a_name_that_triton_cannot_take_is_refused():
    def größe(x):
        return x

    with pytest.raises(gs.GradsmithError, match=r"(?s)only ASCII.*Rename"):
        gs.emit(gs.op(größe), "triton")
