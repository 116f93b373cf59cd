"""The command `gradsmith doctor`, which tests the installation."""

from gradsmith.cli import reporting


def command(as_json: reporting.AsJson = False) -> None:
    """List the frameworks, kernels, thread pool and GPU path found here, and test an op on each."""
    from gradsmith.tools.doctor import diagnose

    reporting.finish(diagnose(), as_json, strict=False)
