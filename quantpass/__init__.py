"""quantpass: `torch.compile(model, backend=int8_backend)` runs a model's linear layers in int8."""

from quantpass import errors, supported  # noqa: F401 (it checks the version of torch)
from quantpass.backend import Backend, fp8_backend, int8_backend
from quantpass.calibration import calibrate, tune
from quantpass.checkpoints import load, save
from quantpass.explanation import explain
from quantpass.exporting import export, quantize_program
from quantpass.offloading import offload
from quantpass.recipe import Recipe
from quantpass.report import Report
from quantpass.stored import quantize_
from quantpass.tensor import QuantizedTensor
from quantpass.weights import invalidate

__all__ = [
    "Backend",
    "QuantizedTensor",
    "Recipe",
    "Report",
    "calibrate",
    "errors",
    "explain",
    "export",
    "fp8_backend",
    "int8_backend",
    "invalidate",
    "load",
    "offload",
    "quantize_",
    "quantize_program",
    "save",
    "tune",
]
