"""What the interpreter cannot show, read from the code that Triton compiles for real GPUs."""

import os
import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import gradsmith as gs
from gradsmith.compiler.primitives import BASIC
from gradsmith.kernels.gpu import grid, text
from tests.conformance import reference
from tests.conformance.backends.triton import Triton
from tests.conformance.test_random_ops import random_call
from tests.kernels.gpu.ahead_of_time import (
    CAPABILITIES,
    catalogue_kernels,
    check,
    empty_cache,
    form_kernels,
    instructions,
    kernels_of,
)

INEXACT = r"fma|mad\.\w*\.?f|approx|ftz|div\.full"


@pytest.fixture(autouse=True, scope="module")
def _empty_cache():
    with empty_cache():
        yield


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape or (64,), dtype=dtype)


def forward(function, *inputs, capability=90):
    (kernel,) = kernels_of(gs.op(function), *inputs)
    return check(kernel, capability)


def matching(pattern, compiled):
    return {name for name in instructions(compiled) if re.search(pattern, name)}


def exact_steps(a, b):
    return gs.floor(a / b) + gs.ceil(a * b + a) * gs.sqrt(a) - gs.round(1 / b) + gs.trunc(abs(a) / 3)


def test_every_basic_primitive_has_a_spelling():
    assert text.DIALECT.templates.keys() >= BASIC


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize(
    ("name", "dtype", "layout"),
    [
        ("sign_ste", torch.bfloat16, "full"),
        ("prelu", torch.float16, "channels last"),
        ("lsq", torch.float32, "channels"),
        ("snake", torch.float64, "scalar"),
    ],
)
def test_a_sample_of_the_catalogue_compiles(name, dtype, layout, capability):
    first, second = kernels = catalogue_kernels(name, dtype, [layout])
    assert (first.text.name, second.text.name) == (f"{name}_kernel", f"{name}_backward_kernel")
    for kernel in kernels:
        check(kernel, capability)


@pytest.mark.parametrize(
    ("name", "dtype", "count"),
    [
        ("scan", torch.bfloat16, 2),
        ("scan over the last axis", torch.float64, 2),
        ("rows", torch.float16, 2),
        ("groups", torch.float64, 2),
        ("odd groups", torch.float32, 2),
        ("columns", torch.float32, 5),
    ],
)
def test_scans_and_reductions_compile(name, dtype, count):
    kernels = form_kernels(name, dtype)
    assert len(kernels) == count
    for kernel in kernels:
        assert matching(INEXACT, check(kernel, 80)) == set()


def test_a_scans_backward_waits_for_its_history_before_it_reads_it():
    code = check(form_kernels("scan", torch.float32)[1], 90).asm["ptx"]
    written = code.index("st.global")
    assert re.search(r"bar(rier)?\.sync|ld\.global", code[written:])[0].startswith("bar")
    assert "ld.global.nc" not in code


def test_a_compiled_run_is_added_two_terms_at_a_time():
    """A longer reduction would have the order of the compiler's layout."""
    code = forward(lambda x: gs.sum(x, group=32), ones(4, 64)).asm["ttgir"]
    reduced = re.findall(r"\}\) : \(tensor<(\d+)x(\d+)x1xf64", code)
    assert reduced == [(str(512 >> level), "2") for level in range(5)]


@pytest.mark.parametrize("name", ["scan", "rows", "groups"])
def test_scans_and_rows_move_data_in_vectors_of_16_bytes(name):
    assert {"ld.global.v4.b32", "st.global.v4.b32"} <= instructions(
        check(form_kernels(name, torch.float32)[0], 90)
    )


@pytest.mark.parametrize("index", range(8))
def test_random_ops_compile(index):
    """The compiler is stricter than the interpreter about the shapes and types of what meets."""
    random, backend = np.random.default_rng([4, index]), Triton("triton")
    op = reference.as_op(reference.random_steps(random, [*reference.EXACT, *reference.NONLINEAR_RULES]))
    arrays, k, *_ = random_call(random, backend, index)
    inputs = [x if isinstance(x, float) else backend.tensor(x).requires_grad_() for x in arrays]
    kernels = kernels_of(op, *inputs, k=k)
    assert kernels
    for kernel in kernels:
        check(kernel, 80)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_smooth_function_is_linked_from_libdevice(dtype):
    def everything(a, b):
        names = "exp expm1 log log1p tanh erf erfc sin cos atan"
        return sum(getattr(gs, name)(a) for name in names.split()) + a**b + a % b

    compiled = forward(everything, ones(1, dtype=dtype), ones(1, dtype=dtype))
    linked = {name.removesuffix("f") for name in re.findall(r'symbol = "__nv_(\w+)"', compiled.asm["ttir"])}
    assert linked >= {"exp", "expm1", "log", "log1p", "tanh", "erfc", "sin", "cos", "atan", "pow", "fmod"}
    assert not re.search(r"math\.(exp|log|sin|cos|sqrt)|arith\.(divf|remf)", compiled.asm["ttir"])


@pytest.mark.parametrize(("dtype", "suffix"), [(torch.float32, "f32"), (torch.float64, "f64")])
def test_exact_steps_are_not_fused_approximated_or_flushed(dtype, suffix):
    compiled = forward(exact_steps, ones(dtype=dtype), ones(dtype=dtype))
    assert matching(INEXACT, compiled) == set()
    # ptxas may still fuse a `mul` and an `add` that do not state their rounding.
    assert matching(rf"^(mul|add|sub|div|sqrt)\..*{suffix}$", compiled) == {
        f"{name}.rn.{suffix}" for name in ("mul", "add", "sub", "div", "sqrt")
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_steps_of_number_formats_are_not_fused_approximated_or_flushed(dtype):
    def steps(a):
        return gs.exponent(a) + gs.round_float(a, "bfloat16") + gs.nearest(a, [0.1, 0.3, 2])

    assert matching(INEXACT, forward(steps, ones(dtype=dtype))) == set()
    linked = forward(lambda a: gs.exp2(a) + gs.log2(a), ones(dtype=dtype)).asm["ttir"]
    assert "__nv_ldexp" in linked


def test_that_check_fails_with_other_options(monkeypatch):
    monkeypatch.setattr(text, "OPTIONS", {"enable_fp_fusion": True, "enable_reflect_ftz": True})
    assert {"fma.rn.f32", "div.rn.ftz.f32"} <= matching(INEXACT, forward(exact_steps, ones(), ones()))


@pytest.mark.parametrize(("divisor", "divides"), [(2, False), (-0.25, False), (3, True), (2.0**-130, True)])
def test_a_division_becomes_a_product_only_where_that_is_exact(divisor, divides):
    assert ("__nv_fdiv_rn" in forward(lambda x: x / divisor, ones()).asm["ttir"]) == divides


def test_zeros_keep_their_sign():
    code = forward(lambda x: gs.where(x > 1, -0.0, -x), ones()).asm["llir"]
    assert re.search(r"select i1 %\d+, (float -0\.0|i32 -2147483648)", code)
    assert "fsub" not in code


@pytest.mark.parametrize(("dtype", "suffix"), [(torch.float16, "f16"), (torch.bfloat16, "bf16")])
def test_halves_are_computed_in_float32_and_rounded_to_nearest(dtype, suffix):
    compiled = forward(lambda x: x * x + 3, ones(dtype=dtype), capability=80)
    assert matching(r"^(mul|add|fma)\..*f\d", compiled) == {"mul.rn.f32", "add.rn.f32"}
    (rounding,) = matching(rf"^cvt\..*{suffix}(x2)?\.f32", compiled)
    assert rounding.startswith("cvt.rn.")


def test_float64_is_rounded_to_a_half_through_the_sticky_bit():
    code = forward(lambda a, b: a + b, ones(dtype=torch.bfloat16), ones(dtype=torch.float64)).asm["llir"]
    assert str((1 << 40) - 1) in code


def test_numbers_keep_float64_precision():
    compiled = forward(lambda x, a: x * 0.1 + a, ones(dtype=torch.float64), 0.3)
    assert matching("f32", compiled) == set()
    assert "0d3FB999999999999A" in compiled.asm["ptx"]
    assert re.search(r"%a_number: f64", compiled.asm["ttir"])


@pytest.mark.parametrize("layout", ["full", "scalar", "channels", "channels last"])
def test_data_moves_in_vectors_of_16_bytes(layout):
    for kernel in catalogue_kernels("prelu", torch.bfloat16, [layout]):
        found = instructions(check(kernel, 90))
        assert {"ld.global.v4.b32", "st.global.v4.b32"} <= found
        assert "st.global.b16" not in found


def test_a_size_of_one_is_an_argument_like_any_other():
    op = gs.op(lambda x: x + 1)
    (kernel,) = kernels_of(op, ones(1))
    assert kernels_of(op, ones(17)) == [kernel]
    assert re.search(r"%size: i32 loc", check(kernel, 90).asm["ttir"])


def test_wide_indexes_are_never_cut_to_32_bits(monkeypatch):
    monkeypatch.setattr(grid, "NARROW_INDEX_LIMIT", 0)
    op = gs.op(lambda x, weight: gs.ops.sign_ste(x) + x * weight)
    kernels = [
        *kernels_of(op, ones(2, 3, 40).requires_grad_(), ones(3, 1).requires_grad_()),
        *kernels_of(op, ones(2, 3, 40).requires_grad_(), ones(3, 1)),
    ]
    assert len(kernels) == 4
    for kernel in kernels:
        code = check(kernel, 80).asm["ttir"]
        assert not re.search(r"arith\.(muli|divsi|remsi) .*i32", code)
        assert all("i64" in line for line in code.splitlines() if "tt.addptr" in line)


def test_any_name_compiles():
    def größe(α, index, tl, FLOAT):
        return α * index + tl * FLOAT

    assert forward(größe, ones(), ones(), 1.0, ones(1)).name.isascii()


def test_the_interpreter_leaves_triton_as_it_was():
    modules = (tl, tl.core, tl.math, tl.tensor, tl.dtype, triton.JITFunction)
    before = [dict(vars(module)) for module in modules]
    kernels_of(gs.ops.prelu, ones().requires_grad_(), ones(1).requires_grad_())
    assert all(
        vars(module)[name] is value
        for module, old in zip(modules, before, strict=True)
        for name, value in old.items()
    )
    assert "TRITON_INTERPRET" not in os.environ
