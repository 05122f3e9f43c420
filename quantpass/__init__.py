"""quantpass: `torch.compile(model, backend=int8_backend)` runs a model's linear layers in int8."""

from quantpass import errors
from quantpass.backend import Backend, int8_backend
from quantpass.explanation import explain
from quantpass.recipe import Recipe
from quantpass.report import Report
from quantpass.weights import invalidate

__all__ = ["Backend", "Recipe", "Report", "errors", "explain", "int8_backend", "invalidate"]
