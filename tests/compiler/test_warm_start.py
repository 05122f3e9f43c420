"""A later process reuses what an earlier one built."""

import copy
import os
import shutil
import subprocess
import sys

import pytest
import torch
from harness import error
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

from quantpass import Backend, Recipe, calibrate, quantize_

pytestmark = pytest.mark.real_sizes


@pytest.fixture
def run():
    """Compiles as a new process would. It returns the output, and whether the whole graph came from the cache."""

    def compiled(model, x, recipe=None):
        torch._dynamo.reset()
        counters.clear()
        y = torch.compile(model, backend=Backend(recipe))(x)
        return y, counters["aot_autograd"]["autograd_cache_hit"] == 1

    with torch._functorch.config.patch(enable_autograd_cache=True, strict_autograd_cache=True):
        yield compiled


def test_a_cached_graph_quantizes_the_weights_that_it_meets(run):
    first, second, x = nn.Linear(64, 64), nn.Linear(64, 64), torch.randn(8, 64)
    expected, _ = run(first, x)
    (again, hit), (other, other_hit) = run(first, x), run(second, x)
    assert (hit, other_hit) == (True, True)
    assert torch.equal(again, expected)
    assert 1e-4 < error(other, second(x)) < 0.02


def test_no_graph_is_reused_for_another_recipe_name_or_scheme(run):
    layer, x, skipping = nn.Linear(64, 64), torch.randn(8, 64), Recipe(skip="*")
    quantized, _ = run(layer, x)
    assert error(run(layer, x, skipping)[0], layer(x)) < 1e-6
    for recipe in (Recipe(), Recipe(rotate=False), Recipe()):
        stored = quantize_(copy.deepcopy(layer), recipe)
        assert torch.equal(run(stored, x)[0], quantized) == (recipe == Recipe())
    assert run(stored, x)[1]


def test_a_calibrated_graph_is_cached(run):
    model, x = nn.Sequential(nn.Linear(64, 64)), torch.randn(8, 64) * torch.logspace(-1, 1, 64)
    recipe = calibrate(model, [x], Recipe(smooth=0.5))
    (expected, _), (actual, hit) = run(model, x, recipe), run(model, x, recipe)
    assert hit
    assert torch.equal(actual, expected)


def test_torchs_portable_cache_carries_a_graph(run):
    layer, x = nn.Linear(64, 64), torch.randn(8, 64)
    torch.compiler._cache.CacheArtifactManager.clear()
    expected, _ = run(layer, x)
    artifacts, _ = torch.compiler.save_cache_artifacts()
    with fresh_cache():
        torch.compiler.load_cache_artifacts(artifacts)
        actual, hit = run(layer, x)
    assert hit
    assert torch.equal(actual, expected)


def test_a_copied_cache_needs_no_compiler(tmp_path):
    program = """
import sys, torch, quantpass
torch.manual_seed(0)
layer, x = quantpass.quantize_(torch.nn.Linear(64, 64)), torch.randn(8, 64)
print(layer(x).sum().item(), "torch._inductor.lowering" in sys.modules)
print(torch.compile(layer, backend="quantpass")(x).sum().item(), quantpass.compile(layer)(x).sum().item())
"""

    def outcome(cache, **settings):
        settings |= {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / cache)}
        return subprocess.run(
            [sys.executable, "-c", program], env=os.environ | settings, capture_output=True, text=True
        )

    built = outcome("built")
    assert built.stdout.split()[1:2] == ["False"], built.stderr
    shutil.move(tmp_path / "built", tmp_path / "copied")
    slim = outcome("copied", PATH=str(tmp_path))
    assert (slim.returncode, slim.stdout) == (0, built.stdout), slim.stderr
    assert "MissingCompilerError" in outcome("empty", PATH=str(tmp_path)).stderr
