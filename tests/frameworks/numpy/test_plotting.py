import io

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot

import gradsmith as gs
from gradsmith.tools.plot.curves import sample
from scripts import catalogue_page

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def lines(figure):
    return {line.get_label(): line.get_data() for line in figure.axes[0].lines}


def test_the_figure_has_the_curves_the_formulas_and_what_is_saved():
    figure = gs.ops.sign_ste.plot(clip=2)
    (x, value), (_, gradient) = lines(figure).values()
    np.testing.assert_array_equal(value, np.where(x >= 0, 1, -1))
    np.testing.assert_array_equal(gradient, abs(x) <= 2)
    assert figure.axes[0].get_title() == "sign_ste(x, clip=2)"
    text = figure.axes[1].texts[0].get_text()
    assert "abs(x) <= clip" in text
    assert "1 bit an element" in text


def test_other_inputs_get_curves_and_a_nonlinear_rule_gets_both_signs():
    x, dweight = lines(gs.ops.prelu.plot(weight=0.5))["dweight for dy = 1"]
    np.testing.assert_array_equal(dweight, np.minimum(x, 0))
    assert list(lines(gs.ops.lower_bound.plot())) == ["value", "dx for dy = 1", "dx for dy = -1"]


def test_a_random_op_is_drawn_once_and_leaves_the_generator_alone():
    np.random.seed(3)
    (x, value), (_, slope), *more = lines(gs.ops.rrelu.plot(training=True)).values()
    np.testing.assert_allclose(value, slope * x)
    assert not more
    assert np.random.random() == np.random.RandomState(3).random()


@pytest.mark.parametrize("axis", [0, 2, -3, (1, 2, 3), None])
def test_the_range_lies_along_an_axis_that_is_reduced(axis):
    curves = sample(gs.op(lambda x: x / gs.amax(x, axis))._definition, {})
    np.testing.assert_allclose(curves.value, curves.x / 4)


def test_text_stays_text():
    figure = gs.op(lambda x, *, label=r"$\nothing$": x).plot()
    figure.savefig(io.BytesIO())
    assert "nothing$" in figure.axes[0].get_title()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"x": 1.0}, "runs along `x`"), ({"weight": np.ones(3)}, "this `weight`"), ({"w": 1}, "unknown option")],
)
def test_bad_settings_leave_no_figure(options, message):
    with pytest.raises(gs.GradsmithError, match=message):
        gs.ops.prelu.plot(**options)
    assert pyplot.get_fignums() == []


@pytest.mark.parametrize("name", gs.ops.__all__)
def test_every_op_of_the_catalogue_has_finite_curves(name):
    curves = sample(getattr(gs.ops, name)._definition, {})
    assert np.isfinite([curves.value, *curves.gradients.values()]).all()
    assert np.ptp(curves.value) > 0


def test_the_catalogue_page_is_current():
    text = catalogue_page.PAGE.read_text(encoding="utf-8")
    assert catalogue_page.page() == text, "run scripts/catalogue_page.py"
    assert all(f"| `{name}(" in text for name in gs.ops.__all__)
