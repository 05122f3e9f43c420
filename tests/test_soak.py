import concurrent.futures
import random

import blocks
import torch
from torch import nn

from benchmarks.memory import settled
from quantpass import int8_backend


# In torch 2.11, threads race to restore this setting after each dynamic call, and later tests would inherit it.
@torch._dynamo.config.patch(assume_static_by_default=True)
def test_ten_thousand_calls_from_four_threads_keep_memory_flat():
    model, x = nn.Sequential(blocks.gelu_block(128), blocks.llama_mlp()), torch.randn(90, 128)
    compiled = torch.compile(model, backend=int8_backend, dynamic=True)
    expected = compiled(x)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]

    @torch.no_grad()
    def work(seed, calls):
        rows = random.Random(seed).choices(range(2, 91), k=calls)
        return all(torch.allclose(compiled(x[:m].clone()), expected[:m], atol=1e-5) for m in rows)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4), [250] * 4))
        before = settled("RssAnon")
        assert all(pool.map(work, range(4, 8), [2500] * 4))
        assert settled("RssAnon") - before < 2 << 20  # A leak of one small tensor a call would be 5 MB.
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs
