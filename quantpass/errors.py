"""Every error that quantpass raises on purpose. Each message gives the cause and the remedy."""


class QuantpassError(Exception):
    """The base of all the others."""


class RecipeError(QuantpassError, ValueError):
    """A recipe has an unknown value, an impossible combination, or a pattern that matches nothing."""


class OptionError(QuantpassError, ValueError):
    """An option, mode or argument is unknown, or has a value that cannot be used."""


class MissingCompilerError(QuantpassError, RuntimeError):
    """The compiler that the kernels need is not installed."""


class CacheError(QuantpassError, OSError):
    """Compiled code cannot be written, because the cache folder is full or read-only."""


class UnsupportedDeviceError(QuantpassError, RuntimeError):
    """The hardware cannot run the kernels."""


class UnsupportedTorchError(QuantpassError, ImportError):
    """The installed torch is older or newer than those that quantpass supports."""


class UnsupportedLibraryError(QuantpassError, ImportError):
    """The installed transformers or diffusers is older than those that quantpass supports."""


class GradientError(QuantpassError, RuntimeError):
    """A backward pass reached a quantized graph."""


class WeightError(QuantpassError, RuntimeError):
    """A weight cannot be quantized, or a quantized weight cannot be written to in this way."""


class CheckpointError(QuantpassError, ValueError):
    """A checkpoint cannot be read or written, or does not fit the model."""


class CalibrationError(QuantpassError, ValueError):
    """Batches cannot be calibrated on, or an accuracy budget cannot be met."""


class ExportError(QuantpassError, RuntimeError):
    """A model cannot be traced, built or written as a package."""


class OffloadError(QuantpassError, RuntimeError):
    """A budget is too small, or offloaded weights cannot be written or read."""


class ShardingError(QuantpassError, RuntimeError):
    """Ranks disagree, another rank failed, or a sharded weight cannot be used in this way."""


class ForkError(QuantpassError, RuntimeError):
    """A process was forked at a moment that leaves it unable to build kernels."""


class ModelError(QuantpassError, ValueError):
    """A model, or the input for it, cannot be found, loaded or used."""
