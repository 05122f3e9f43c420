"""Each feature with the size limits, the caches and the kernels that users get. Other tests turn some of those off.

Sharding, the server and export have such tests in test_examples.py, tools/test_serve.py and exporting/test_package.py.
"""

import copy

import blocks
import pytest
import torch
from harness import error
from torch._dynamo.utils import counters

import quantpass as qp

pytestmark = pytest.mark.real_sizes


@pytest.fixture(autouse=True)
def _with_the_graph_cache():
    with torch._functorch.config.patch(enable_autograd_cache=True):
        yield


def in_two_processes(run):
    """What `run` gives, which must be the same when Dynamo has forgotten it and the caches have not."""
    first = run()
    torch._dynamo.reset()
    assert torch.equal(run(), first)
    return first


def compiled(model, x):
    return in_two_processes(lambda: torch.compile(model, backend=qp.int8_backend)(x))


@pytest.mark.parametrize(("dtype", "most"), [("fp8", 0.1), ("int4", 0.2)])
def test_a_saved_model(dtype, most, tmp_path):
    model, x = blocks.gelu_mlp(), torch.randn(20, 128)
    qp.save(qp.quantize_(copy.deepcopy(model), qp.Recipe(dtype)), tmp_path)
    assert 1e-3 < error(compiled(qp.load(blocks.gelu_mlp(), tmp_path), x), model(x)) < most
    assert counters["aot_autograd"]["autograd_cache_hit"]


def test_offload(tmp_path):
    model, x = blocks.gelu_mlp(), torch.randn(20, 128)
    offloaded = qp.offload(qp.quantize_(copy.deepcopy(model)), "40KB", "cpu", tmp_path)
    assert 1e-4 < error(compiled(offloaded, x), model(x)) < 0.03


def test_convolutions():
    model, x = blocks.residual_block().eval(), torch.randn(2, 64, 8, 8)
    assert 1e-4 < error(in_two_processes(lambda: qp.compile(copy.deepcopy(model))(x)), model(x)) < 0.03
    assert counters["aot_autograd"]["autograd_cache_hit"]


def test_experts_and_an_int8_cache():
    model = blocks.mixture(hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_local_experts=2)
    stored, ids = qp.quantize_(copy.deepcopy(model), qp.Recipe(kv_cache="int8")), torch.randint(50, (1, 9))
    assert isinstance(stored.model.layers[0].mlp.experts.down_proj, qp.QuantizedTensor)
    logits = in_two_processes(lambda: qp.compile(copy.deepcopy(stored))(ids, use_cache=True).logits)
    assert 1e-4 < error(logits, model(ids).logits) < 0.05
