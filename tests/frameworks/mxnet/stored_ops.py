"""A user's module. tests/fixtures/mxnet names the op in it, so neither may be renamed."""

import gradsmith as gs


@gs.op
def shifted(x, shift, *, gain=1.0, kind="plain", added_later=0.0):
    return gain * (abs(x) if kind == "absolute" else x) + shift + added_later
