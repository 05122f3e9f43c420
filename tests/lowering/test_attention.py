import blocks
import pytest
import torch
import torch.nn.functional as F
from harness import Definition, dynamic, error, on_target
from torch import nn
from torch.testing import FileCheck

from quantpass import Recipe, quantize_program
from quantpass.lowering.cpu import has_attention
from quantpass.runtime import ops
from quantpass.testing import emit

pytestmark = pytest.mark.skipif(not has_attention(), reason="this processor keeps torch's attention")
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


@pytest.mark.parametrize(("dtype", "masked"), [(torch.bfloat16, boolean), (torch.float16, additive)])
def test_16_bit_attention_is_fp32s_rounded_once(dtype, masked, monkeypatch):
    def narrowed(queries, keys):
        given = [*operands(queries, keys), *masked(queries, keys)]
        given = [each.clamp(min=-6e4).to(dtype) if each.is_floating_point() else each for each in given]
        return [dynamic(each, [axis for axis in (2, 3) if each.shape[axis] in (7, 9)]) for each in given]

    monkeypatch.setattr("quantpass.lowering.cpu._NATIVE_PRODUCTS", {})
    program = emit(attend, tuple(narrowed(7, 9)), target="cpu")
    assert "qp::attention" in program.source
    for sizes in [(2, 3), (3, 150), (33, 64), (70, 131)]:
        arguments = narrowed(*sizes)
        exact = attend(*(each.float() if each.is_floating_point() else each for each in arguments))
        assert error(program.run(*arguments).float(), exact) < 1.05 * error(exact.to(dtype).float(), exact)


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
        (16, torch.bfloat16, 0.0, int(has_attention(torch.bfloat16))),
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


@pytest.mark.parametrize(("recipe", "tokens", "narrows"), [({}, 64, True), ({}, 16, False), (WEIGHT_ONLY, 64, False)])
def test_on_amx_long_attention_between_int8_layers_is_bf16(monkeypatch, recipe, tokens, narrows):
    def forward(m, x, mask):
        q, k, v = m.qkv(x).unflatten(-1, (3, 4, 32)).permute(2, 0, 3, 1, 4)
        return m.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))

    monkeypatch.setattr("quantpass.passes.fuse_attention.has_bf16_tiles", lambda: True)
    model = blocks.Layers(forward, qkv=nn.Linear(128, 384), out=nn.Linear(128, 128))
    inputs = torch.randn(2, tokens, 128), torch.rand(2, 1, 1, tokens) < 0.7
    program = emit(model, inputs, target="cpu", recipe=Recipe(**recipe))
    assert ("qp::attention" not in program.source) == ("bfloat16" in program.source) == narrows
    assert error(program.run(*inputs), model(*inputs)) < 0.02
