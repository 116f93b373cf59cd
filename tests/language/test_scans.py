"""Defining a scan, and what is refused then."""

import copy
import pickle

import numpy as np
import pytest

import gradsmith as gs

X = np.arange(6.0).reshape(2, 3)


@gs.scan(axis=1)
def total(x, v=gs.State(10.0), *, gain=1.0):
    return v + gain * x, v + gain * x


def test_the_axis_has_a_default_and_each_call_may_choose_another():
    assert total(X).tolist() == [[10, 11, 13], [13, 17, 22]]
    assert total(X, axis=-2, gain=2.0).tolist() == [[10, 12, 14], [16, 20, 24]]


def test_a_rule_belongs_to_the_step_and_a_copy_keeps_the_axis():
    halving = total.with_grad(lambda dy, x, v, *, gain: (dy[0] + dy[1], (dy[0] + dy[1]) / 2))
    assert halving.vjp(1.0, X)[0].tolist() == [[1.75, 1.5, 1]] * 2
    assert halving.step.vjp((1.0, None), 0.0, 0.0) == (1, 0.5)
    assert total.vjp(1.0, X)[0].tolist() == [[3, 2, 1]] * 2


@pytest.mark.parametrize("op", [total, total.step, gs.ops.lif, gs.ops.lif.step])
def test_a_scan_and_its_step_pickle_by_name(op):
    assert pickle.loads(pickle.dumps(op)) is op is copy.deepcopy(op)


def test_a_step_nests_in_another_scan():
    twice = gs.scan(lambda x, v=gs.State(0.0): total.step(x, total.step(x, v)[1]))
    assert twice(X).tolist() == [[0, 2, 4], [6, 10, 14]]


MISTAKES = {
    "no state": (lambda x, v=0.0: (x, v), r"needs at least one state.*\n.*gs.State"),
    "only states": (lambda v=gs.State(0.0): (v, v), "one other input"),
    "a state as an option": (lambda x, *, v=gs.State(0.0): (x, v), "all positional"),
    "its own axis": (lambda x, v=gs.State(0.0), *, axis=0: (x, v), "has a parameter `axis`.*\nRename"),
    "too few values": (
        lambda x, v=gs.State(0.0): x + v,
        r"returns 1 value\(s\), and needs at least 2.*\n.*result, v",
    ),
    "a reduction": (lambda x, v=gs.State(0.0): (gs.sum(x), v), "has a reduction.*\nReduce outside"),
    "a scan": (lambda x, v=gs.State(0.0): (total(x), v), r"calls the scan `total`.*\n.*`total.step`"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_names_the_op_the_cause_and_the_fix(name):
    function, message = MISTAKES[name]
    with pytest.raises(gs.GradsmithError, match=f"`<lambda>` {message}|`<lambda>`.*{message}"):
        gs.scan(function)(X)


def test_a_state_starts_from_a_number():
    with pytest.raises(gs.GradsmithError, match=r"`gs.State` cannot start from a `ndarray`.*\n.*in the call"):
        gs.State(X)


def test_a_rule_that_sums_what_gradsmith_sums_is_refused():
    scaled = gs.op(lambda x, w: x * w).with_grad(lambda dy, x, w: (dy * w, gs.sum(dy * x, 0)))
    with pytest.raises(gs.GradsmithError, match=r"sums the gradient of `w`.*count twice"):
        scaled.vjp(1.0, X, X[0])


ruled_total = total.with_grad(lambda dy, x, v, *, gain: dy)
renamed = gs.ops.linear_recurrence.with_grad(lambda dy, a, b, h: (None, *dy))


@pytest.mark.parametrize("scan", [ruled_total, renamed])
def test_the_step_of_a_copy_pickles_by_the_name_of_that_copy(scan):
    assert pickle.loads(pickle.dumps(scan.step)) is scan.step


def test_a_plain_op_refuses_a_state():
    with pytest.raises(gs.GradsmithError, match=r"has the state `v`.*\n.*`@gs.scan`"):
        gs.op(lambda x, v=gs.State(0.0): (x + v, x + v))
