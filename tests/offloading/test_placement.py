"""The order of waits, prefetches, kernels and releases in the generated code."""

import re

import blocks
import pytest
import torch
from harness import Definition, dynamic
from offloads import minimum, offloaded_copy, same_bits, slow_copies, stager_of
from torch import nn
from torch.testing import FileCheck

from quantpass import Recipe, int8_backend, quantize_
from quantpass.offloading import ledger, stager
from quantpass.testing import emit


def stack():
    return quantize_(nn.Sequential(blocks.llama_mlp(), blocks.gelu_block(128), blocks.llama_mlp()))


def check_lifetimes(program):
    """Each staged buffer is read by one GEMM, after its wait and before its release, and by nothing else."""
    body = program.source[program.source.index("def call(") :]
    staged = re.findall(r"(buf\d+) = buf\d+\[\d\]", body)
    assert staged
    for buffer in staged:
        lines = [line for line in program.calls.splitlines() if re.search(rf"\b{buffer}\b", line)]
        steps = [re.search(r"prefetch|scaled_mm|chain|release|wait|$", line)[0] for line in lines]
        assert re.fullmatch("(prefetch )?(scaled_mm|chain) release( wait)?", " ".join(steps)), (buffer, steps)
        assert not re.search(rf"= (reinterpret_tensor\()?{buffer}\b.*reuse", body)
    assert "not aligned" not in body
    assert "quantpass.fetch" not in body


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_the_next_copy_starts_before_each_matmul(monkeypatch, target):
    slow_copies(monkeypatch)
    model, x = stack(), dynamic(torch.randn(9, 128))
    program, resident = (emit(each, x, target=target) for each in (offloaded_copy(model), model))
    # The CPU quantizes in the same kernel as it multiplies, but for the last layer, which is alone in its chain.
    first, gemm = ("wait", "chain") if target == "cpu" else ("_quantize_", "scaled_mm")
    check = FileCheck()
    for _ in range(4):
        check = check.check(first) if target == "cpu" else check.check(first).check_next("wait")
        check = check.check_next("prefetch").check_next(gemm).check_next("release")
    check.check("wait").check_next("scaled_mm").check_next("release").run(program.calls)
    assert re.search(r"wait.*, 51200 \* s\d+,", program.calls), "the work is an expression of the rows"
    check_lifetimes(program)
    assert target == "cpu" or [k.name for k in program.kernels if k.source] == [k.name for k in resident.kernels]
    for rows in (9, 9, 20):
        x = torch.randn(rows, 128)
        assert same_bits(program.run(x), resident.run(x))


def test_pointwise_readers_run_before_the_release(monkeypatch):
    def forward(m, ids):
        h = m.words(ids) + m.places[: len(ids)] * m.gains[1]
        return (h @ m.plain).relu() + h, m.gains.t()

    slow_copies(monkeypatch)
    matrices = {name: torch.randn(64, 64) for name in ("places", "gains", "plain")}
    model, ids = blocks.Layers(forward, words=nn.Embedding(64, 64), **matrices), torch.randint(64, (9,))
    run = emit(offloaded_copy(model), dynamic(ids), target="cpu", recipe=Recipe(skip="*")).run
    for _ in range(3):
        torch.testing.assert_close(tuple(y + 0 for y in run(ids)), model(ids), atol=1e-4, rtol=1e-4)


def test_a_table_that_modulates_a_norm_keeps_the_bits_in_bf16():
    def forward(m, x, time):
        shift, scale = (m.table[None] + time).chunk(2, dim=1)
        return m.layer(x) * (1 + scale) + shift

    model = blocks.Layers(forward, table=torch.randn(2, 64), layer=nn.Linear(64, 64)).bfloat16()
    inputs = torch.randn(1, 9, 64).bfloat16(), torch.randn(1, 2, 64).bfloat16()
    assert same_bits(*(emit(each, inputs, target="cpu").run(*inputs) for each in (offloaded_copy(model), model)))


@pytest.mark.parametrize(("factor", "moves"), [(2, True), (9, False)])
def test_a_captured_step_copies_only_what_is_not_resident(monkeypatch, factor, moves):
    slow_copies(monkeypatch)
    resident, x = stack(), torch.randn(9, 128)
    run = Definition(model := offloaded_copy(resident, minimum(resident) * factor))
    expected, staging = [run(x) for _ in range(3)][-1], stager_of(model)
    staging._transport.is_capturing, before = True, staging.moved_bytes
    assert same_bits(run(x), expected)
    assert staging.moved_bytes - before == staging.forecast.moved_bytes
    assert bool(staging.forecast.moved_bytes) == moves


def claim_without_waiting(self, weights):
    return {weight: slot.offset for weight, slot in zip(weights, self._ledger.claim(weights), strict=True)}


def release_before_the_matmul(self, weights):
    self.release()
    self.now -= 1


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [(stager.Stager, "_arrived", claim_without_waiting), (ledger.Ledger, "hint", release_before_the_matmul)],
)
def test_slow_copies_catch_a_missing_wait_and_an_early_release(monkeypatch, owner, name, fault):
    slow_copies(monkeypatch)
    model, x = stack(), dynamic(torch.randn(9, 128))
    run = emit(offloaded_copy(model), x, target="cpu").run
    expected = emit(model, x, target="cpu").run(x)
    assert all(same_bits(run(x), expected) for _ in range(3))
    monkeypatch.setattr(owner, name, fault)
    assert not same_bits(run(x), expected)


def test_a_small_budget_keeps_siblings_apart():
    model, x = quantize_(blocks.projections(128, 64)), torch.randn(4, 128)
    counts = [
        emit(offloaded_copy(model, minimum(model) * factor), x, target="sm_90").calls.count("scaled_mm")
        for factor in (1, 3)
    ]
    assert counts == [2, 1]


def test_copies_run_ahead_across_blocks_graph_breaks_and_steps(monkeypatch):
    def forward(m, x):
        for block in m.blocks:
            x = block(x)
        return m.last(x)

    resident = blocks.Layers(forward, blocks=nn.ModuleList(blocks.gelu_block(128) for _ in range(6)))
    resident.last = nn.Linear(128, 128)  # This one stays uncompiled.
    model, x = offloaded_copy(quantize_(resident), 3 * 128 * 128 + 11_000), torch.randn(9, 128)
    for block in (*model.blocks, *resident.blocks):
        block.compile(backend=int8_backend)
    for _ in range(2):
        assert same_bits(model(x), resident(x))
    book, late = stager_of(model)._ledger, []
    claim = book.claim
    monkeypatch.setattr(book, "claim", lambda weights: late.append(weights[0] not in book.slots) or claim(weights))
    before = stager_of(model).moved_bytes
    for _ in range(2):
        assert same_bits(model(x), resident(x))
    assert late == [False] * 14
    assert stager_of(model).moved_bytes - before == 2 * stager_of(model).forecast.moved_bytes > 0
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2, "one for each model"
