"""The CUDA transport's races, memory and graph capture."""

import copy

import blocks
import pytest
import torch
from offloads import minimum, offloaded_copy, same_bits, stager_of
from torch import nn

from quantpass import int8_backend, offload, quantize_
from quantpass.offloading import to_cuda

pytestmark = pytest.mark.gpu
DELAY = 3_000_000  # cycles: about 2 ms


def stack():
    with torch.device("cuda"):
        return quantize_(nn.Sequential(*(blocks.gelu_block(1024) for _ in range(8))).bfloat16())


def rows():
    return torch.randn(64, 1024, device="cuda", dtype=torch.bfloat16)


@pytest.mark.parametrize("disk", [False, True], ids=["host", "disk"])
@pytest.mark.parametrize("slow", ["copies", "kernels"])
def test_neither_stream_overtakes_the_other(monkeypatch, tmp_path, slow, disk):
    def delayed(self, pieces):
        with torch.cuda.stream(self.side):
            torch.cuda._sleep(DELAY * (slow == "copies"))
        wait = start(self, pieces)
        return lambda: (wait(), torch.cuda._sleep(DELAY * (slow == "kernels")))

    model, x, start = stack(), rows(), to_cuda.CudaTransport.start
    fast = torch.compile(offloaded_copy(model, 3_500_000, "cuda", tmp_path if disk else None), backend=int8_backend)
    expected = torch.compile(model, backend=int8_backend)(x)
    monkeypatch.setattr(to_cuda.CudaTransport, "start", delayed)
    assert same_bits([fast(x) for _ in range(4)], [expected] * 4)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert same_bits(fast(x), expected)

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
    model = offload(source, budget := 3_500_000)
    for _ in range(3):
        model(x)
    assert budget * 0.9 < torch.cuda.memory_allocated() - before < budget * 1.01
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
