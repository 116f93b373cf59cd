import numpy as np
import pytest
import torch

import gradsmith as gs


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        (gs.Param(0.5), torch.tensor(0.5)),
        (gs.Param(0.5, shape=2, axis=1), torch.tensor([0.5, 0.5])),
        (gs.Param([1, 2], shape=(2, 2)), torch.tensor([[1.0, 2], [1, 2]])),
        (gs.Param(np.array([0.1]), dtype=np.float64), torch.tensor([0.1], dtype=torch.float64)),
        (gs.Buffer(torch.ones(1, requires_grad=True), dtype="bfloat16"), torch.ones(1).bfloat16()),
        (gs.Buffer(True, dtype=torch.float16), torch.tensor(1.0).half()),
    ],
)
def test_state_starts_from_a_number_a_list_or_an_array(state, expected):
    torch.testing.assert_close(
        gs.torch.Layer(gs.ops.prelu, weight=state).weight.data, expected, rtol=0, atol=0
    )


def test_two_layers_made_from_one_description_share_nothing():
    start = np.zeros(1)
    description = gs.Param(start, dtype="float64")
    start += 1
    first, second = (gs.torch.Layer(gs.ops.prelu, weight=description) for _ in range(2))
    first.weight.data += 2
    assert second.weight.item() == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"init": [1, 2]}, "has no `axis`.\n.*axis=1"),
        ({"init": "a"}, "cannot start from this `str`"),
        ({"init": [[1], [1, 2]]}, "cannot start from this `list`"),
        ({"init": 1j}, "cannot start from this `complex`"),
        ({"init": [1, 2], "shape": 3, "axis": 0}, "cannot fill `shape=3`"),
        ({"init": 1, "shape": -1}, "cannot fill `shape=-1`"),
        ({"init": 1, "dtype": "int32"}, "dtype='int32'.*\nUse one of float16"),
        ({"init": 1, "axis": 1.5}, "axis=1.5"),
        ({"init": 1, "shape": (2, 2), "axis": 0}, "only for a vector"),
    ],
)
@pytest.mark.filterwarnings("ignore:Creating an ndarray from ragged")  # NumPy 1.23
def test_a_bad_description(arguments, message):
    with pytest.raises(gs.GradsmithError, match=message):
        gs.Param(**arguments)
