import contextlib
import gc
import os

import hypothesis
import pytest
import rehearsal
import torch
from harness import quantizing_any_size, without_kernels

hypothesis.settings.register_profile("quick", max_examples=12, deadline=None, derandomize=True, database=None)
hypothesis.settings.register_profile("sweep", max_examples=500, deadline=None)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

# Otherwise each process that a test starts spends seconds on trial builds of every instruction set.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
# On a real card, every test would otherwise time its kernels. The tests of tuning turn it back on.
os.environ.setdefault("QUANTPASS_AUTOTUNE", "0")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # The workers already fill the cores. Tests of threading ask for more.


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="run the tests marked gpu on a stand-in card")


def pytest_configure(config):
    is_controller = config.getoption("numprocesses", None) and not hasattr(config, "workerinput")
    if config.getoption("rehearse") and torch.version.cuda and not (is_controller or torch.cuda.is_available()):
        rehearsal.install(config)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    if rehearsal.is_on:
        rehearsal.thin_out(items)


def pytest_collection_finish():
    """The libraries' objects are millions, and Python's collector would keep walking them."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.config.getoption("rehearse") and not rehearsal.is_on:
        pytest.skip("a real card needs no rehearsal")


@pytest.fixture(autouse=True)
def _gpu_targets_need_triton(monkeypatch):
    """With a CPU build of torch, a test is skipped when it comes to emit for a GPU."""
    if torch.version.cuda is None:
        monkeypatch.setattr(
            "quantpass.testing.stand_in.on_gpu", lambda *args: pytest.skip("needs a CUDA build of torch")
        )


@pytest.fixture(autouse=True)
def _markers(request):
    marked = request.node.get_closest_marker
    with contextlib.ExitStack() as stack:
        if not marked("real_sizes"):
            stack.enter_context(quantizing_any_size())
        if marked("by_definition") and not (marked("on_kernels") or marked("gpu")):
            stack.enter_context(without_kernels())
        yield


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.manual_seed(0)
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    threads = torch.get_num_threads()
    # Tests patch the plan and the passes, which a cached graph would skip. test_warm_start.py turns the cache on.
    with torch.no_grad(), torch._functorch.config.patch(enable_autograd_cache=False):
        yield
    torch.set_num_threads(threads)


@pytest.fixture
def with_trials(monkeypatch, tmp_path):
    """The card checks its kernels afresh. A rehearsal does that only here, since it is slow, and on a tiny card."""
    import cards

    from quantpass.core import compat
    from quantpass.lowering.triton.choosing import records, trials

    monkeypatch.setattr(records, "_path", lambda key: tmp_path / f"{hash((key, compat.cache_folder()))}")
    if rehearsal.is_on:
        cards.shrink(monkeypatch)
        monkeypatch.setattr(trials, "runner_for", trials.Runner)
        monkeypatch.setattr(torch.cuda.get_device_properties(0), "multi_processor_count", 1)
