"""Layer 6: safetensors checkpoints, ours and those of other tools."""

from quantpass.checkpoints.loading import load
from quantpass.checkpoints.saving import save

__all__ = ["load", "save"]
