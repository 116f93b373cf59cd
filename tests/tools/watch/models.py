"""Small torch models, and the checks that several test files share."""

import pytest
import torch
from torch import nn

import gradsmith as gs


class Net(nn.Module):
    """`Net(lambda self, x: self.a(x), a=...)`."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def apply(function):
    return Net(lambda self, *args, **kwargs: function(*args, **kwargs))


def mlp(activation=nn.ReLU):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), activation(), nn.Linear(8, 3))


def data(*shape, grad=False):
    return torch.randn(shape or (5, 6), generator=torch.Generator().manual_seed(1)).requires_grad_(grad)


def watched(model, *args, **options):
    with gs.watch(model, **options) as run:
        model(*args).sum().backward()
    return run


def only(run, name):
    (call,) = (call for call in run.calls if call.name == name)
    return call


def problems(run):
    return [(finding.code, finding.where) for finding in run.findings if finding.severity != "note"]


def notes(run):
    return [(finding.code, finding.where) for finding in run.findings if finding.severity == "note"]


def assert_describes(figures, tensor):
    tensor = torch.as_tensor(tensor).detach().double()
    expected = [tensor.mean(), tensor.std(correction=0), tensor.min(), tensor.max(), tensor.norm()]
    actual = [figures.mean, figures.std, figures.min, figures.max, figures.norm]
    assert actual == pytest.approx([float(value) for value in expected], rel=1e-5, abs=1e-6)
    assert (figures.shape, figures.zeros) == (tensor.shape, int((tensor == 0).sum()))
