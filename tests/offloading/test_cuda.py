"""The CUDA transport's races, memory and graph capture."""

import copy

import blocks
import pytest
import torch
from grids import crossed
from harness import error
from offloads import minimum, offloaded_copy, same_bits, stager_of
from rehearsal import needs_a_card, size
from torch import nn
from torch._dynamo.utils import counters

from quantpass import int8_backend, offload, quantize_
from quantpass.offloading import to_cuda

pytestmark = pytest.mark.gpu
DELAY = 3_000_000  # cycles: about 2 ms
WIDTH, BUDGET = size((1024, 3_500_000), (128, 60_000))


def stack():
    with torch.device("cuda"):
        return quantize_(nn.Sequential(*(blocks.gelu_block(WIDTH) for _ in range(8))).bfloat16())


def rows():
    return torch.randn(size(64, 2), WIDTH, device="cuda", dtype=torch.bfloat16)


@pytest.mark.parametrize(("slow", "source"), crossed(["copies", "kernels"], ["host", "disk"]))
def test_neither_stream_overtakes_the_other(monkeypatch, tmp_path, slow, source):
    def delayed(self, pieces):
        with torch.cuda.stream(self.side):
            torch.cuda._sleep(DELAY * (slow == "copies"))
        wait = start(self, pieces)
        return lambda: (wait(), torch.cuda._sleep(DELAY * (slow == "kernels")))

    disk = source == "disk"
    model, x, start = stack(), rows(), to_cuda.CudaTransport.start
    fast = torch.compile(offloaded_copy(model, BUDGET, "cuda", tmp_path if disk else None), backend=int8_backend)
    expected = torch.compile(model, backend=int8_backend)(x)
    monkeypatch.setattr(to_cuda.CudaTransport, "start", delayed)
    assert same_bits([fast(x) for _ in range(4)], [expected] * 4)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert same_bits(fast(x), expected)

    needs_a_card("a race")
    torch.cuda.synchronize()
    monkeypatch.setattr(torch.cuda.Stream, "wait_event", lambda *args: None)
    if not disk:  # From disk, the CPU's own wait for the reader hides some races.
        assert not same_bits([fast(x) for _ in range(2)], [expected] * 2), "the events must be what prevents it"


def test_a_read_larger_than_the_pinned_buffers(tmp_path):
    model, x = nn.Sequential(nn.Linear(4000, 3001), nn.Linear(3001, 4000)).cuda(), torch.randn(4, 4000).cuda()
    offloaded = offloaded_copy(model, device="cuda", folder=tmp_path)
    assert all(same_bits(offloaded(x), model(x)) for _ in range(3))


def test_the_card_holds_no_more_than_the_budget():
    x, source = rows(), stack().cpu()
    copy.deepcopy(source).cuda()(x)
    before = torch.cuda.memory_allocated()
    model = offload(source, BUDGET)
    for _ in range(3):
        model(x)
    assert BUDGET * 0.9 < torch.cuda.memory_allocated() - before < BUDGET * 1.01
    assert model[0].linear.weight.codes.handle.record.source.bytes.is_pinned()


def test_a_captured_step_replays_beside_ordinary_calls():
    model, x = stack(), rows()
    offloaded = offloaded_copy(model, minimum(model) * 4, "cuda")
    fast, resident = (torch.compile(each, backend=int8_backend) for each in (offloaded, model))
    for _ in range(3):
        fast(x)
    assert stager_of(offloaded).forecast.layout.resident
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fast(x)
    for _ in range(3):
        x.copy_(rows())
        graph.replay()
        assert same_bits(y, resident(x))
        assert same_bits(fast(x), y)


@pytest.mark.parametrize("is_stored", [False, True])
def test_plain_torch_compile_captures_no_copy(is_stored):
    model = blocks.gelu_block(WIDTH).cuda().bfloat16()
    model, x = quantize_(model) if is_stored else model, rows()
    fast = torch.compile(offloaded_copy(model, device="cuda"), mode="reduce-overhead")
    assert all(error(fast(x), model(x)) < 0.02 for _ in range(4))
    assert counters["inductor"]["cudagraph_skips"] == 1, "a captured graph would keep each weight on the card"
