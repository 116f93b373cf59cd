"""With a private API of torch taken away, ops still give right answers, on the portable path."""

import functools
import importlib
import re
from pathlib import Path

import pytest
import torch

import gradsmith as gs
from gradsmith.frameworks.torch import private
from gradsmith.frameworks.torch.fused import launch
from tests.frameworks.torch.cases import Together, data

APIS = re.findall(r'_find\("([\w.]+)"\)', Path(private.__file__).read_text())


def test_this_torch_has_them_all():
    assert len(APIS) > 5
    assert private.MISSING == []


@pytest.mark.parametrize("api", APIS)
def test_without(api, monkeypatch):
    owner, _, name = f"torch.{api}".rpartition(".")
    before = dict(vars(private))
    try:
        # torch itself needs them all, so one is gone only while we look for it.
        with monkeypatch.context() as patch:
            patch.delattr(functools.reduce(getattr, owner.split(".")[1:], torch), name)
            importlib.reload(private)
        monkeypatch.setattr(launch, "step", None)
        model = Together()
        model.check_step(model)
        assert f"portable, because this torch has no `torch.{api}`" in gs.ops.rbf.explain(data())
    finally:
        vars(private).update(before)
