"""The public names and signatures, as lines of text."""

import inspect

from tests.processes import ROOT

PINNED = (ROOT / "tests" / "fixtures" / "api.txt").read_text().splitlines()


def lines(owner, names, prefix=""):
    found = []
    for name in names:
        signature = inspect.signature(getattr(owner, name))
        parameters = [one.replace(annotation=one.empty) for one in signature.parameters.values()]
        found.append(f"{prefix}{name}{inspect.Signature(parameters)}")
    return found
