"""Exported models: what they hold, and that they load elsewhere and later."""

import json
import sys

import mxnet as mx
import pytest

import gradsmith as gs
from tests.frameworks.mxnet import stored_ops
from tests.frameworks.mxnet.running import block_of, outcome
from tests.processes import ROOT, run_python

FIXTURE = ROOT / "tests" / "fixtures" / "mxnet" / "version1"
X = [[[-2, 1], [-4, 3]]]


def exported(prefix):
    net = mx.gluon.nn.HybridSequential(prefix="")
    net.add(
        gs.mxnet.Layer(gs.ops.prelu, prefix="prelu_", weight=gs.Param([0.5, 0.25], axis=1)),
        gs.mxnet.Layer(gs.ops.rrelu, prefix="rrelu_", lower=0.25, upper=0.75),
        gs.mxnet.Layer(stored_ops.shifted, prefix="shifted_", shift=-1, gain=gs.Buffer(2), kind="absolute"),
        gs.mxnet.Layer(gs.ops.lower_bound, prefix="bound_", bound=gs.Buffer([0.5])),
    )
    net.initialize()
    net.hybridize()
    net(mx.nd.array(X))
    net.export(str(prefix))
    return prefix


def calls_in(prefix):
    nodes = json.loads(prefix.with_name(f"{prefix.name}-symbol.json").read_text())["nodes"]
    return [json.loads(node["attrs"]["call"]) for node in nodes if node["op"] == "gradsmith"]


def test_a_new_export_and_a_stored_one_load_in_a_new_process(tmp_path):
    code = f"""
        import json, sys
        import mxnet as mx
        import gradsmith.mxnet

        for prefix in sys.argv[1:]:
            net = mx.gluon.SymbolBlock.imports(f"{{prefix}}-symbol.json", "data", f"{{prefix}}-0000.params")
            x = mx.nd.array({X})
            x.attach_grad()
            with mx.autograd.record(train_mode=False):
                y = net(x)
            y.backward(mx.nd.array([[[-1, 1], [1, 1]]]), train_mode=False)
            arrays = [y, x.grad, net.params["prelu_weight"].grad(), net.params["shifted_gain"].grad()]
            with mx.autograd.train_mode():
                draws = net(mx.nd.full((1, 2, 50), -100)).asnumpy()
            print(json.dumps([*(array.asnumpy().tolist() for array in arrays), len({{*draws.flat}}) > 90]))
    """
    printed = run_python(code, exported(tmp_path / "net"), FIXTURE).splitlines()
    expected = [[[[0.5, 1], [0.5, 5]]], [[[0.5, 2], [0, 2]]], [-2, 0], [0], True]
    assert [json.loads(line) for line in printed] == [expected] * 2


def test_an_export_holds_names_and_options_only(tmp_path):
    prelu, rrelu, shifted, _ = calls_in(exported(tmp_path / "net"))
    assert prelu == {
        "version": 1,
        "op": "gradsmith.ops:prelu",
        "tensors": ["x", "weight"],
        "axes": {"weight": 1},
    }
    assert rrelu == calls_in(FIXTURE)[1]
    assert (shifted["op"], shifted["options"]) == (f"{stored_ops.__name__}:shifted", {"kind": "absolute"})


def loaded(call, numbers="2.0"):
    graph = json.loads(gs.ops.leaky_relu(mx.sym.var("x")).tojson())
    graph["nodes"][1]["attrs"] = {
        "call": call if isinstance(call, str) else json.dumps(call),
        "numbers": numbers,
    }
    return mx.gluon.SymbolBlock(mx.sym.load_json(json.dumps(graph)), mx.sym.var("x", dtype="float32"))


CALL = {"version": 1, "op": f"{stored_ops.__name__}:shifted", "tensors": ["x"], "numbers": ["shift"]}


def test_a_name_means_the_op_that_has_it_at_loading(monkeypatch):
    before = loaded(CALL)
    monkeypatch.setattr(stored_ops, "shifted", gs.op(lambda x, shift, *, gain=3.0: gain * x - shift))
    assert [one.tolist() for one in outcome(loaded(CALL), [1])] == [[1], [3]]
    assert [one.tolist() for one in outcome(before, [1])] == [[3], [1]]


def test_an_op_that_is_defined_again_is_not_confused_with_the_old_one(monkeypatch):
    def define(factor):
        op = gs.op(lambda x: factor * x)
        monkeypatch.setattr(sys.modules[__name__], "scaled", op, raising=False)
        return block_of(op, "hybridized")

    x = mx.nd.ones(1)
    old = define(2)
    assert old(x).asscalar() == 2
    assert (define(3)(x).asscalar(), old(x).asscalar()) == (3, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({**CALL, "version": 2}, "version 2 of gradsmith's format"),
        ({**CALL, "op": "no_such_module:shifted"}, "`no_such_module:shifted`, which cannot be imported"),
        ({**CALL, "op": "os:getcwd"}, "no gradsmith op"),
        ({**CALL, "op": "print('text')"}, "no gradsmith op"),
        ({**CALL, "op": "venv.__main__:main"}, "no gradsmith op"),
        ({**CALL, "op": None, "local": "inner-0123"}, "`inner`, which had no import name"),
        ({**CALL, "options": {"kinds": "plain"}}, "unknown option `kinds`"),
        ({**CALL, "numbers": ["shift", "gain"]}, "do not match"),
        ({**CALL, "numbers": [], "options": {"shift": 1}}, "damaged"),
        ({**CALL, "tensors": []}, "damaged"),
        ({**CALL, "axes": {"other": 1}}, "damaged"),
        ("[1, 2", "damaged"),
    ],
)
def test_a_model_that_cannot_load_says_why(call, message):
    with pytest.raises(mx.MXNetError, match=message):
        loaded(call)
