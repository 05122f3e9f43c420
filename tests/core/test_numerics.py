import pytest
import torch
from harness import error
from hypothesis import given
from hypothesis import strategies as st

from quantpass.core import numerics
from quantpass.core.formats import INT8
from quantpass.runtime import ops


def product(x, weight, rotate=True, centred=False):
    codes, scales, pre_scale, mean, *_ = numerics.quantize_weight(weight, INT8, rotate, True, centred=centred)
    rows, row_scales, row_offsets, _ = ops.quantize(x, "int8", rotate, pre_scale, mean)
    return ops.scaled_mm(
        rows, row_scales, [codes], [scales], [None], torch.float32, "int8", None if mean is None else row_offsets
    )


def test_the_rotation_is_the_regular_hadamard_matrix():
    four = torch.ones(4, 4) - 2 * torch.eye(4).flip(0)
    matrix = torch.kron(torch.kron(four, four), four) / 8
    assert torch.equal(numerics.rotate(torch.eye(128)), torch.block_diag(matrix, matrix))
    assert torch.equal(matrix @ matrix, torch.eye(64))


@given(st.integers(1, 40), st.integers(3, 200), st.booleans(), st.booleans(), st.integers(0, 2**31))
def test_codes_are_within_half_a_step(n, k, rotate, per_row, seed):
    weight = torch.randn(k, n, generator=torch.Generator().manual_seed(seed)).t()
    codes, scales, pre_scale, *_ = numerics.quantize_weight(weight, INT8, rotate, per_row)
    assert pre_scale is None
    assert codes.is_contiguous()
    assert (codes.abs().amax(1) == 127).all() if per_row else len(scales.unique()) == 1
    assert (codes - numerics.transform(weight, rotate) / scales[:, None]).abs().max() <= 0.5001


def test_pieces_do_not_change_the_result(monkeypatch):
    weight = torch.randn(400, 20)
    whole = numerics.quantize_weight(weight, INT8, True, per_row=False, centred=True)
    monkeypatch.setitem(numerics._PIECE, "cpu", 150)
    assert all(map(torch.equal, numerics.quantize_weight(weight, INT8, True, per_row=False, centred=True)[:4], whole))


def test_rotation_tames_outliers():
    x, weight = torch.randn(32, 256), torch.randn(100, 256)
    x[:, 7] *= 100
    weight[:, 7] /= 100
    assert error(product(x, weight), x @ weight.t()) < error(product(x, weight, rotate=False), x @ weight.t()) / 4


def test_a_head_is_centred_and_scaled():
    x, weight = torch.randn(32, 64), torch.randn(2000, 64) + 20 * torch.randn(64)
    treated = error(product(x, weight, centred=True), x @ weight.t())
    assert treated < error(product(x, weight), x @ weight.t()) / 10


@pytest.mark.parametrize("weight", [torch.zeros(2000, 8), torch.full((2000, 8), 0.25)], ids=["zeros", "constant"])
def test_a_head_with_no_spread(weight):
    x = torch.randn(3, 8)
    torch.testing.assert_close(product(x, weight, centred=True), x @ weight.t())


@pytest.mark.parametrize("n", [10, 2000], ids=["layer", "head"])
def test_a_bad_weight_shows_in_its_own_column(n):
    weight = torch.randn(n, 8)
    weight[4, 2] = torch.inf
    assert product(torch.randn(3, 8), weight, centred=n > 10).isnan().any(0).nonzero().tolist() == [[4]]


def test_fake_results_match_the_real_ones():
    x, vector, weight = torch.randn(5, 70), torch.rand(70), torch.randn(2000, 70)
    codes = torch.ones(9, 128, dtype=torch.int8)
    norm = {"norm": "rms mul", "operands": [vector[None]], "norm_dtype": torch.bfloat16, "keep_norm": True}
    for op, args, kwargs in [
        (ops.QUANTIZE, (x, "int8", True, vector, vector), norm),
        (ops.QUANTIZE, (torch.randn(5, 64), "float32", False), {}),
        (ops.QUANTIZE_WEIGHT, (weight, [2000, 70, 70, 1, 0], "int8", True, True, True), {}),
        (
            ops.SCALED_MM,
            (codes, vector[:9], [codes] * 2, [vector[:9]] * 2, [None] * 2, torch.half, "int8"),
            {"gated": True},
        ),
    ]:
        results = torch.library.opcheck(op, args, kwargs, test_utils=("test_schema", "test_faketensor"))
        assert set(results.values()) == {"SUCCESS"}
