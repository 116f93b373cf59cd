"""The error that every part of gradsmith raises."""


class GradsmithError(Exception):
    """Base class of every error that gradsmith raises on purpose."""

    __module__ = "gradsmith"
