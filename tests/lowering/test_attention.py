import blocks
import pytest
import torch
import torch.nn.functional as F
from grids import slow
from harness import Definition, dynamic, error, on_target
from torch import nn
from torch.testing import FileCheck

from quantpass import Recipe, quantize_program
from quantpass.lowering.cpu import has_attention
from quantpass.runtime import fused_ops, ops
from quantpass.testing import emit

pytestmark = pytest.mark.skipif(not has_attention(), reason="this processor keeps torch's attention")
HAS_BF16 = torch.cpu.get_capabilities().get("avx512_bf16")
WEIGHT_ONLY = {"activations": "float"}


def attend(q, k, v, mask=None, causal=False):
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=True) * 2


def operands(queries, keys):
    q = torch.randn(2, queries, 4, 32).transpose(1, 2) * 3
    return dynamic(q, 2), *(dynamic(torch.randn(2, 2, keys, 32), 2) for _ in range(2))


def no_mask(queries, keys):
    return ()


def causal(queries, keys):
    return None, True


def boolean(queries, keys):
    """With whole blocks ruled out, and a query that sees nothing."""
    mask = torch.rand(2, 1, queries, keys) < 0.7
    mask[0, :, :, : keys // 2], mask[1, :, 1] = False, False
    return (dynamic(mask, [2, 3]),)


def additive(queries, keys):
    mask = torch.randn(4, 1, keys)
    mask[0, :, keys // 2 :], mask[1, :, :1] = -torch.inf, torch.finfo(torch.float32).min
    return (dynamic(mask[None].clone(), 3),)


@pytest.mark.parametrize(
    ("target", "masked"),
    [("cpu", no_mask), ("cpu", causal), ("cpu", boolean), ("cpu", additive), ("avx2", causal), ("avx2", boolean)],
)
def test_the_kernel_is_torchs_attention(target, masked):
    run = on_target(target, attend, *operands(7, 9), *masked(7, 9))
    for sizes in [(2, 3), (3, 150), (5, 17), (33, 64), (70, 131), (197, 197)]:
        arguments = *operands(*sizes), *masked(*sizes)
        assert error(run(*arguments), attend(*arguments)) < 2e-6
        arguments[0][0, 1, 0, 0] = torch.nan
        if masked is not boolean:
            assert run(*arguments).isnan().any(-1).nonzero().tolist() == [[0, 1, 0]]


@pytest.mark.parametrize(("dtype", "masked"), [(torch.bfloat16, boolean), slow(torch.float16, additive)])
def test_16_bit_attention_rounds_no_more_than_torchs(dtype, masked, monkeypatch):
    def narrowed(queries, keys):
        given = [*operands(queries, keys), *masked(queries, keys)]
        given = [each.clamp(min=-6e4).to(dtype) if each.is_floating_point() else each for each in given]
        return [dynamic(each, [axis for axis in (2, 3) if each.shape[axis] in (7, 9)]) for each in given]

    monkeypatch.setattr("quantpass.passes.fuse_attention.has_attention", lambda *args: True)
    program = emit(attend, tuple(narrowed(7, 9)), target="cpu")
    assert "qp::attention" in program.source
    for sizes in [(2, 3), (3, 150), (33, 64), (70, 131)]:
        arguments = narrowed(*sizes)
        exact = attend(*(each.float() if each.is_floating_point() else each for each in arguments))
        rounds_weights = dtype == torch.bfloat16 and sizes[0] > 16
        least = attend(*arguments) if rounds_weights else exact.to(dtype)
        assert error(program.run(*arguments).float(), exact) < (1.05 + 0.2 * rounds_weights) * error(
            least.float(), exact
        )


def test_a_long_context_is_shared_among_threads_and_keeps_its_bits():
    def given(queries, keys):
        q, k, v = operands(queries, keys)
        return q, k, v, dynamic(torch.rand(2, 4, queries, keys) < 0.7, [2, 3])

    calls, results = [given(2, 257), given(12, 1500)], []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        run = on_target("cpu", attend, *given(7, 9))
        results.append([run(*arguments) for arguments in calls])
    for arguments, alone, shared in zip(calls, *results, strict=True):
        assert torch.equal(alone, shared)
        assert error(alone, attend(*arguments)) < 2e-6


def test_heads_of_another_size_are_padded():
    q, k, v = (torch.randn(2, 3, length, 40) for length in (37, 20, 20))
    program = emit(attend, (q, k, v), target="cpu")
    FileCheck().check("fused_attention").check_not("scaled_dot_product").run(program.calls)
    assert error(program.run(q, k, v), attend(q, k, v)) < 2e-6


def test_a_decode_step_copies_no_keys():
    import transformers

    model = blocks.llama(num_key_value_heads=2, num_attention_heads=4, num_hidden_layers=1)
    caches = [transformers.StaticCache(model.config, 40) for _ in range(2)]
    for cache in caches:
        model(torch.tensor([[5, 6, 7]]), past_key_values=cache)
    step, ids = (
        blocks.Layers(lambda m, ids, cache: m.inner(ids, past_key_values=cache).logits, inner=model),
        torch.tensor([[8]]),
    )
    program = emit(step, (ids, caches[0]), target="cpu")
    FileCheck().check("fused_attention").check_not("scaled_dot_product").run(program.calls)
    assert "(1, 2, 2, 40, 16)" not in program.source
    assert error(program.run(ids, caches[0]), step(ids, caches[1])) < 0.03


@pytest.mark.parametrize(
    ("size", "dtype", "dropout", "count"),
    [
        (16, torch.float32, 0.0, 1),
        (24, torch.float32, 0.0, 0),
        (16, torch.bfloat16, 0.0, 1),
        (16, torch.float32, 0.5, 0),
    ],
)
def test_other_attention_stays_torchs(size, dtype, dropout, count):
    def forward(m, x):
        return F.scaled_dot_product_attention(m.q(x), x, x, dropout_p=dropout) + 1

    run = Definition(blocks.Layers(forward, q=nn.Linear(size, size, dtype=dtype)))
    run(torch.randn(1, 2, 5, size, dtype=dtype))
    assert len(run.calls(ops.ATTENTION)) == count


def test_heads_that_are_tiled_are_not_taken_for_shared_ones():
    def forward(m, x, keys):
        tiled = keys[:, :, None].expand(2, -1, -1, -1, -1).reshape(x.shape)
        return F.scaled_dot_product_attention(m.q(x), tiled, tiled) + 1

    model, inputs = blocks.Layers(forward, q=nn.Linear(16, 16)), (torch.randn(1, 4, 8, 16), torch.randn(1, 2, 8, 16))
    assert error(Definition(model)(*inputs), model(*inputs)) < 0.02


def test_a_query_whose_heads_broadcast_stays_torchs():
    model = blocks.Layers(
        lambda m, x, keys: F.scaled_dot_product_attention(m.q(x), keys, keys) + 1, q=nn.Linear(64, 64)
    )
    inputs = torch.randn(2, 1, 8, 64), torch.randn(2, 4, 8, 64)
    assert error(quantize_program(torch.export.export(model, inputs)).module()(*inputs), model(*inputs)) < 0.02


def rounding(q, k, v, mask=None, causal=False):
    return ops.attention(q, k, v, mask, causal, 0.15, True)


@pytest.mark.skipif(not HAS_BF16, reason="needs bf16 products")
@pytest.mark.parametrize("masked", [causal, boolean, additive])
def test_products_in_bf16(masked):
    run = on_target("cpu", rounding, *operands(7, 9), *masked(7, 9))
    for sizes in [(3, 150), (16, 20), (17, 5), (33, 64), (70, 131), (197, 300)]:
        arguments = *operands(*sizes), *masked(*sizes)
        low, high = (1e-4, 7e-3) if sizes[0] > 16 else (-1, 2e-6)
        assert low < error(run(*arguments), rounding(*arguments)) < high


@pytest.mark.skipif(not HAS_BF16, reason="needs bf16 products")
def test_heads_that_bf16_would_spoil_keep_their_precision():
    run, (q, k, v) = on_target("cpu", rounding, *operands(7, 9)), operands(40, 70)
    bias, turns = torch.randn(32) * 100, torch.arange(70)[:, None] * torch.rand(32)
    # A bias is taken off. One that a rotary embedding has turned cannot be, and its head runs in fp32.
    assert 1e-4 < error(run(q, k + bias, v), rounding(q, k, v)) < 7e-3
    assert error(run(q, k + bias * turns.cos(), v), rounding(q, k + bias * turns.cos(), v)) < 1e-4
    for spoilt in (q, k, v):
        before, spoilt.view(torch.int32)[0, 0, 5, 0] = spoilt.clone(), 0x7FFFFFFF
        assert torch.equal(run(q, k, v).isnan(), rounding(q, k, v).isnan())
        spoilt.copy_(before)


def block(heads, size):
    def forward(m, x, mask):
        q, k, v = m.qkv(x).unflatten(-1, (3, heads, size)).permute(2, 0, 3, 1, 4)
        return m.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))

    return blocks.Layers(forward, qkv=nn.Linear(64, 3 * heads * size), out=nn.Linear(heads * size, 64))


@pytest.mark.parametrize(("target", "heads", "size"), [("cpu", 4, 48), slow("cpu", 2, 128), slow("avx2", 4, 32)])
def test_attention_gives_the_next_layers_codes(target, heads, size):
    def inputs(batch, tokens):
        mask = torch.arange(tokens) < torch.randint(1, tokens + 1, (batch, 1, 1, 1))
        return dynamic(torch.randn(batch, tokens, 64) * 3, [0, 1]), dynamic(mask, [0, 3])

    model = block(heads, size)
    torch.set_num_threads(3)
    run, definition = on_target(target, model, *inputs(3, 5)), Definition(model, dynamic=True)
    for batch, tokens in [(2, 2), (7, 3), (5, 7), (3, 37), (2, 64), (4, 150)]:
        x, mask = inputs(batch, tokens)
        y = run(x, mask)
        assert error(y, definition(x, mask)) < (0.01 if tokens > 16 else 1e-3)
        assert torch.equal(y[-2:], run(x[-2:].clone(), mask[-2:].clone())), "an item does not depend on its batch"
    assert definition.units[0].calls(fused_ops.ATTENTION_TO_CODES)


@pytest.mark.parametrize(("recipe", "may_round"), [({}, True), (WEIGHT_ONLY, False), ({"skip": "out"}, False)])
def test_attention_may_round_only_between_layers_that_do(recipe, may_round):
    run = Definition(block(2, 32), Recipe(**recipe))
    run(torch.randn(2, 20, 64), None)
    assert [node.args[6] for node in run.calls(ops.ATTENTION)] == [may_round]
