"""A child that is forked while another thread is busy answers or raises."""

import multiprocessing
import sys
import threading

import pytest
import torch
from harness import error
from offloads import offloaded_copy, stager_of
from torch import nn

from quantpass import errors, quantize_
from quantpass.compiler import eager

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


def test_while_a_kernel_is_built(monkeypatch, held):
    start, pause = held
    built, fresh = (quantize_(nn.Linear(64, width)).requires_grad_(False) for width in (64, 77))
    expected = built(x := torch.randn(8, 64))
    monkeypatch.setattr(eager, "_build", lambda *given, build=eager._build: pause() or build(*given))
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
