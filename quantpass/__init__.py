"""quantpass: `torch.compile(model, backend=int8_backend)` runs a model's linear layers in int8."""

from quantpass.core import supported  # noqa: F401 (refuses an unsupported torch before anything else runs)

# isort: split
# These modules register what torch's ops do with a QuantizedTensor.
import quantpass.compiler.stored_matmuls
import quantpass.sharding.distributing
import quantpass.sharding.fsdp
import quantpass.tensor.rules  # noqa: F401

# isort: split
from quantpass import errors
from quantpass.calibration import calibrate, tune
from quantpass.checkpoints import load, save
from quantpass.compiler.backend import Backend, fp8_backend, int8_backend
from quantpass.compiler.weight_cache import invalidate
from quantpass.core.report import Report
from quantpass.explaining import explain
from quantpass.exporting import export, quantize_program
from quantpass.integrations import loading_on_import
from quantpass.integrations.compiling import compile
from quantpass.model.offload import offload
from quantpass.recipe import Recipe
from quantpass.stored import quantize_
from quantpass.tensor import QuantizedTensor

loading_on_import.install()

__all__ = [
    "Backend",
    "QuantizedTensor",
    "Recipe",
    "Report",
    "calibrate",
    "compile",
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
