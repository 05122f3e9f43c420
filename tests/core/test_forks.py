"""A child that is forked while another thread is busy answers or raises."""

import multiprocessing
import sys
import threading

import pytest
import torch
from harness import error
from offloads import offloaded_copy, stager_of
from torch import nn

from quantpass import Recipe, errors, quantize_
from quantpass.compiler import eager
from quantpass.compiler.eager import on_cpu
from quantpass.core import cpp

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
RIGHT, WRONG, REFUSED = 0, 1, 2


def outcome_in_a_child(model, x, expected):
    def child():
        try:
            sys.exit(RIGHT if error(model(x), expected) < 0.02 else WRONG)
        except errors.ForkError:
            sys.exit(REFUSED)

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join(60)
    process.kill()
    return process.exitcode


@pytest.fixture
def held():
    """`start(work)` runs it on a thread until it calls `pause`. The thread ends with the test."""
    torch.set_num_threads(1)  # OpenMP's own pool does not survive a fork.
    arrived, released, threads = threading.Event(), threading.Event(), []

    def pause():
        arrived.set()
        released.wait()

    def start(work):
        threads.append(threading.Thread(target=work))
        threads[0].start()
        assert arrived.wait(60)

    yield start, pause
    released.set()
    threads[0].join()


def test_while_a_kernel_is_built(monkeypatch, held, tmp_path):
    start, pause = held
    built, fresh = (quantize_(nn.Linear(64, 64), Recipe(dtype)).requires_grad_(False) for dtype in ("int8", "fp8"))
    expected = built(x := torch.randn(8, 64))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    on_cpu._library.cache_clear()
    eager.kernels.kernel_for.cache_clear()
    monkeypatch.setattr(cpp, "_build", lambda *given, build=cpp._build: pause() or build(*given))
    start(lambda: fresh(x))
    assert outcome_in_a_child(built, x, expected) == RIGHT
    assert outcome_in_a_child(fresh, x, None) == REFUSED


def test_while_an_offloaded_model_runs(held):
    start, pause = held
    model, x = offloaded_copy(quantize_(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)))), torch.randn(8, 64)
    expected = model(x)

    def work():
        with stager_of(model).session():
            pause()

    start(work)
    assert outcome_in_a_child(model, x, expected) == RIGHT
