"""Shows, checks and runs the code that the backend generates, for any target and with no GPU."""

from quantpass.testing.emitter import emit
from quantpass.testing.program import Kernel, Program

__all__ = ["Kernel", "Program", "emit"]
