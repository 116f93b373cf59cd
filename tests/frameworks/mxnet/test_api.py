import gradsmith as gs
from tests.api import PINNED, lines


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert lines(gs.mxnet, gs.mxnet.__all__, "mxnet.") == [
        line for line in PINNED if line.startswith("mxnet.")
    ]
