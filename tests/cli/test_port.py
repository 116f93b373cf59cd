import json
import sys

import pytest

import gradsmith as gs
from gradsmith.cli import main
from tests.processes import MAIN_PYTHON, MXNET_PYTHON, run_python

HAND_WRITTEN = """
import torch

print("loading")


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        y = x.new(x.size())
        y[x >= 0] = 1
        y[x < 0] = -1
        return y

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        dy[x.abs() > 1] = 0
        return dy


class Bound(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bound):
        ctx.save_for_backward(x, bound)
        return torch.max(x, bound)

    @staticmethod
    def backward(ctx, dy):
        x, bound = ctx.saved_tensors
        return ((x >= bound) | (dy < 0)).to(dy.dtype) * dy, None
"""
# Each runner defines `MODES` and `run(function, mode, dy, *inputs)`.
RUNNERS = {
    "mindspore": """
import mindspore as ms

MODES = ("pynative", "jit", "graph")


class WithGradient(ms.nn.Cell):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def loss(self, x, others, dy):
        return (self.function(x, *others) * dy).sum()

    def construct(self, x, others, dy):
        return self.function(x, *others), ms.grad(self.loss)(x, others, dy)


def run(function, mode, *lists):
    ms.set_context(mode=ms.GRAPH_MODE if mode == "graph" else ms.PYNATIVE_MODE)
    cell, (dy, x, *others) = WithGradient(function), (ms.Tensor(one, ms.float32) for one in lists)
    return (ms.jit(cell) if mode == "jit" else cell)(x, tuple(others), dy)
""",
    "mxnet": """
import mxnet as mx

MODES = ("eager", "hybridized")


def run(function, mode, *lists):
    block = mx.gluon.nn.HybridLambda(lambda F, *inputs: function(*inputs))
    block.hybridize(mode == "hybridized")
    dy, *inputs = map(mx.nd.array, lists)
    inputs[0].attach_grad()
    with mx.autograd.record():
        y = block(*inputs)
    y.backward(dy)
    return y, inputs[0].grad
""",
}
SCRIPT = """
import json, sys
sys.modules["gradsmith"] = None
import bound, sign
{runner}
def function_of(module):
    return next(one for one in map(vars(module).get, module.__all__) if not isinstance(one, type))

for mode in MODES:
    results = [
        *run(function_of(sign), mode, [1] * 6, [-2, -1, 0, 0.5, 1, 2]),
        *run(function_of(bound), mode, [0, 2, 15], [1, 2, 3], [0, 1, 5]),
        run(function_of(bound), mode, [-1] * 3, [1, 2, 3], [0, 1, 5])[1],
    ]
    print(json.dumps([result.asnumpy().tolist() for result in results]))
"""


@pytest.fixture
def port(capfd, monkeypatch, tmp_path):
    def run(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "path", list(sys.path))
        monkeypatch.setattr(sys, "argv", ["gradsmith", "port", *arguments])
        with pytest.raises(SystemExit) as raised:
            main()
        return raised.value.code, *capfd.readouterr()

    return run


@pytest.mark.parametrize(
    ("target", "python", "modes"),
    [("mindspore", MAIN_PYTHON, 3), ("mxnet", MXNET_PYTHON, 2)],
    ids=["mindspore", "gluon"],
)
def test_hand_written_ops_run_elsewhere_without_gradsmith(port, tmp_path, target, python, modes):
    (tmp_path / "tutorial.py").write_text(HAND_WRITTEN)
    code, out, err = port("tutorial.py:Sign", "--to", target, "-o", "sign.py")
    assert (code, out) == (0, "")
    assert "warning: `Sign` overwrites dy" in err
    assert port("tutorial.py:Bound", "--to", target, "-o", "bound.py")[:2] == (0, "")
    # In a file, since MindSpore's compiler reads the source.
    (tmp_path / "script.py").write_text(SCRIPT.format(runner=RUNNERS[target]))
    printed = run_python("import script", python=python, cwd=tmp_path)
    expected = [[-1, -1, 1, 1, 1, 1], [0, 1, 1, 1, 1, 0], [1, 2, 5], [0, 2, 0], [-1, -1, -1]]
    assert [json.loads(line) for line in printed.splitlines() if line.startswith("[[")] == [expected] * modes


def test_standard_output_holds_the_module_alone(port, tmp_path):
    (tmp_path / "talking.py").write_text("from gradsmith.ops import lower_bound\nprint('loading')\n")
    code, out, err = port("talking.py:lower_bound", "--to", "jax")
    assert (code, out, err) == (0, gs.emit(gs.ops.lower_bound, "jax"), "loading\n")


def test_a_file_is_overwritten_only_by_force(port, tmp_path):
    path = tmp_path / "out.py"
    path.write_text("mine")
    code, _, err = port("gradsmith.ops:rbf", "--to", "torch", "-o", "out.py")
    assert (code, path.read_text()) == (2, "mine")
    assert "--force" in err
    assert port("gradsmith.ops:qrelu", "--to", "torch", "-o", "out.py", "--force")[0] == 2
    assert path.read_text() == "mine"
    assert port("gradsmith.ops:rbf", "--to", "torch", "-o", "out.py", "--force")[0] == 0
    assert path.read_text("utf-8") == gs.emit(gs.ops.rbf, "torch")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("absent.py:f", "--to", "caffe"), "no target 'caffe'"),
        (("absent.py:f", "--to", "torch"), "no file `absent.py`"),
        (("gradsmith.ops:rbf", "--to", "torch", "-o", "absent/out.py"), "Cannot write"),
        (("math:pi", "--to", "torch"), "float"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(port, tmp_path, arguments, message):
    code, out, err = port(*arguments)
    assert (code, out, list(tmp_path.iterdir())) == (2, "", [])
    assert message in err
