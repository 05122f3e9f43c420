"""Layer 6: recipes made from sample data."""

from quantpass.calibration.calibrating import calibrate
from quantpass.calibration.tuning import tune

__all__ = ["calibrate", "tune"]
