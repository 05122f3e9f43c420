import math

import pytest
import torch

from quantpass.tools.evaluate import sqnr


def test_an_error_of_a_hundredth_is_40_db():
    x = torch.arange(1.0, 9.0)
    assert sqnr(x, 1.01 * x) == pytest.approx(40, abs=0.01)
    assert sqnr(x, x) == math.inf


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_an_output_that_is_not_finite_is_the_worst(bad):
    x = torch.ones(4)
    assert min(sqnr(x, -x), sqnr(x, torch.tensor([1, 1, bad, 1]))) == -math.inf
