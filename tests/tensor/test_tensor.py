import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from harness import error
from hypothesis import given, settings
from hypothesis import strategies as st

from quantpass import QuantizedTensor, Recipe, offload, quantize_
from quantpass.choices import Choice
from quantpass.core.layouts import WeightLayout
from quantpass.errors import WeightError
from quantpass.recipe import scheme_for
from quantpass.tensor import from_float

SCHEME = scheme_for(Recipe(), "layer")


def stored(n=12, k=200, transposed=False):
    floats = torch.randn((k, n) if transposed else (n, k))
    return from_float(floats, Choice(SCHEME, WeightLayout(transposed), centred=n >= 16 * k)), floats


@pytest.mark.parametrize(("n", "transposed"), [(12, False), (12, True), (3300, False)], ids=["plain", "Conv1D", "head"])
def test_it_reads_as_its_floats(n, transposed):
    weight, floats = stored(n, transposed=transposed)
    assert (weight.shape, weight.dtype, weight.is_contiguous()) == (floats.shape, torch.float32, True)
    assert type(weight + 0) is torch.Tensor
    assert 1e-3 < error(weight + 0, floats) < 0.01
    assert weight[0].tolist() == weight.numpy()[0].tolist() == weight.dequantize()[0].tolist()


@pytest.mark.parametrize("n", [12, 3300], ids=["plain", "head"])
def test_joined_rows_stay_quantized_only_if_that_changes_no_value(n):
    (weight, _), (other, _) = stored(n), stored(n)
    joined = torch.cat(weight.chunk(2))
    assert isinstance(joined, QuantizedTensor)
    assert torch.equal(joined + 0, weight + 0)
    joined = torch.cat([weight, other])  # Two heads have different means.
    assert isinstance(joined, QuantizedTensor) == (n == 12)
    assert torch.equal(joined + 0, torch.cat([weight + 0, other + 0]))


VIEWS = [
    lambda t, a, b: t[a:b],
    lambda t, a, b: t[..., a * 16 : b * 16],
    lambda t, a, b: t[a :: b + 1],
    lambda t, a, b: t[a % max(len(t), 1)] if t.dim() > 1 and len(t) else t,
    lambda t, a, b: t.transpose(0, -1),
    lambda t, a, b: t.chunk(a + 1, -1)[-1] if t.numel() else t,
    lambda t, a, b: t.unsqueeze(0).expand(b, *t.shape),
    lambda t, a, b: t.reshape(-1),
    lambda t, a, b: t.clone(),
    lambda t, a, b: t.index_select(0, torch.tensor([a, b]) % len(t)) if len(t) else t,
    lambda t, a, b: t[..., torch.tensor([-1, 0])] if t.numel() else t,
]


@settings(max_examples=300)
@given(
    st.sampled_from([(12, 200, False), (12, 200, True), (1100, 64, False), (1, 128, False), (70, 1, True)]),
    st.lists(st.tuples(st.sampled_from(VIEWS), st.integers(0, 8), st.integers(0, 13)), max_size=4),
    st.booleans(),
)
def test_any_chain_of_views_reads_as_on_the_floats(shape, chain, inference):
    actual, _ = stored(*shape)
    expected = actual.dequantize().contiguous()
    with torch.inference_mode(inference), torch.no_grad():
        for view, a, b in chain:
            actual, expected = view(actual, a, b), view(expected, a, b)
        assert torch.equal(actual, expected)


@pytest.mark.parametrize(
    ("select", "codes"),
    [
        (lambda w: w[2:9:2], (4, 256)),
        (lambda w: w.chunk(3)[1].t(), (4, 256)),
        (lambda w: w[:, 64:128], (12, 64)),
        (lambda w: w[:, 128:], (12, 128)),
        (lambda w: w.index_select(0, torch.tensor([5, 5, 1])), (3, 256)),
        (lambda w: w[torch.tensor([-1])], None),
        (lambda w: w[:, 1:65], None),
    ],
)
def test_what_stays_quantized_in_a_copy(select, codes):
    copied = select(stored()[0]).clone()
    assert (copied.codes.shape if isinstance(copied, QuantizedTensor) else None) == codes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_keeps_codes_and_fp32_scales(dtype):
    weight, _ = stored()
    cast = weight.to(dtype)
    assert (cast.dtype, cast.scales.dtype) == (dtype, torch.float32)
    assert torch.equal(cast.float(), weight)
    assert weight.to("meta").codes.is_meta


def through_torch_save(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t)), through_torch_save])
def test_copies_are_equal_and_independent(duplicate):
    weight = torch.nn.Parameter(stored(3300)[0], requires_grad=False)
    before, other = weight.dequantize(), duplicate(weight)
    assert isinstance(other, torch.nn.Parameter)
    assert torch.equal(other.codes, weight.codes)
    assert torch.equal(other, before)
    other.zero_()
    assert torch.equal(weight, before)
    assert not other.any()


def assign_data(w, other):
    w.data = other


def add_to_data(w, other):
    w.data += other


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "write",
    [torch.Tensor.copy_, torch.Tensor.add_, assign_data, add_to_data, lambda w, other: w.t().mul_(other.t())],
)
@pytest.mark.parametrize("source", ["float", "quantized"])
def test_a_write_to_the_whole_is_quantized_again(write, transposed, source):
    (weight, floats), (other, other_floats) = stored(transposed=transposed), stored(transposed=transposed)
    write(weight, other if source == "quantized" else other_floats)
    write(floats, other_floats)
    assert isinstance(weight, QuantizedTensor)
    assert error(weight.dequantize(), floats) < 0.025


@pytest.mark.parametrize(("n", "transposed"), [(12, False), (12, True), (3300, False)], ids=["plain", "Conv1D", "head"])
@pytest.mark.parametrize(
    "write",
    [
        lambda w: w[2:4].copy_(torch.linspace(-3, 3, 200)),
        lambda w: w.__setitem__(torch.tensor([1, 5]), torch.linspace(-3, 3, 200)),
        lambda w: w.index_add_(0, torch.tensor([7]), torch.linspace(-3, 3, 200)[None]),
        lambda w: w.data[1].zero_(),
        lambda w: w.__setitem__((0, 0), 5.0),
        lambda w: w[:, 5:9].fill_(4),
    ],
)
def test_a_write_to_a_part_quantizes_its_rows_and_leaves_the_others(write, n, transposed):
    weight = WeightLayout(transposed).matrix(stored(n, transposed=transposed)[0])
    before, expected = weight.dequantize().clone(), weight.dequantize().clone()
    write(weight)
    write(expected)
    rows = (expected != before).any(1)
    assert torch.equal(weight.dequantize()[~rows], before[~rows])
    assert error(weight.dequantize()[rows], expected[rows]) < 0.012


def test_a_resize_to_the_same_size_changes_nothing():
    model = quantize_(torch.nn.Conv2d(64, 64, 3))
    before = model.weight.dequantize()
    torch.nn.utils.convert_conv2d_weight_memory_format(model, torch.channels_last)
    assert isinstance(model.weight, QuantizedTensor)
    assert torch.equal(model.weight.dequantize(), before)
    with pytest.raises(WeightError):
        model.weight.resize_(64, 64, 9, 1)


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w[3].fill_(torch.inf),
        lambda w: w.t_(),
        lambda w: torch.add(torch.ones(12, 200), 1, out=w),
        lambda w: torch._foreach_mul_([w], 2),
        lambda w: w.fill_(torch.nan),
        lambda w: w.view(torch.int32).zero_(),
    ],
)
def test_any_other_write_raises_and_changes_nothing(write):
    weight, _ = stored()
    before = weight.dequantize()
    with pytest.raises(WeightError):
        write(weight)
    assert torch.equal(weight, before)


def test_an_embedding_dequantizes_only_its_rows():
    floats = torch.randn(1100, 64) + 3
    floats[0] = 0
    table, ids = from_float(floats, Choice(SCHEME, centred=True)), torch.tensor([[0, 7], [1099, 7]])
    rows = F.embedding(ids, table)
    assert torch.equal(rows, table.dequantize()[ids])
    assert not rows[0, 0].any(), "a padding row stays zero"
    with pytest.raises(IndexError):
        F.embedding(torch.tensor([1100]), table)


def test_indexed_rows_are_floats_that_can_be_changed():
    weight, ids = stored()[0], torch.tensor([3, -1])
    rows = weight[ids]
    rows[:, 0] += 300
    assert torch.equal(rows[:, 1:], weight.dequantize()[ids, 1:])


def test_an_optimizers_step_is_refused():
    weight = torch.nn.Parameter(stored()[0])
    weight.grad = torch.ones(weight.shape)
    with pytest.raises(WeightError, match=r"cannot be trained.*skip this layer"):
        torch.optim.SGD([weight], 1e-4).step()


def test_shared_memory():
    layer = quantize_(torch.nn.Linear(64, 64))
    assert not layer.weight.is_shared()
    assert layer.share_memory().weight.is_shared()
    with pytest.raises(WeightError, match="cannot be shared"):
        offload(layer, "1MB", "cpu").share_memory()


def test_a_cast_while_an_output_with_a_gradient_lives():
    model = quantize_(torch.nn.Sequential(torch.nn.LayerNorm(64), torch.nn.Linear(64, 64)))
    with torch.enable_grad():
        y = model(torch.randn(2, 64))
    assert y.requires_grad
    assert {weight.dtype for weight in model.bfloat16().parameters()} == {torch.bfloat16}
