"""Write a differentiable operator once, and run it as a native op and layer in your framework."""

from gradsmith.errors import GradsmithError

__all__ = ["GradsmithError"]
