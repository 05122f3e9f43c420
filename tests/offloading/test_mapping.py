import contextlib
import fcntl
import os
import re
import threading
from pathlib import Path

import pytest
import torch
from harness import Definition, error
from offloads import minimum, same_bits, stager_of
from torch import nn

from quantpass import errors, load, quantize_, save
from quantpass.offloading import ops


def wide():
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(5)))


@pytest.fixture
def streamed(tmp_path):
    """A model that is read from a checkpoint, that file, an input and the right answer."""
    model, x = quantize_(wide()), torch.randn(3, 1024)
    save(model, tmp_path)
    loaded = load(wide(), tmp_path, device="cpu", budget=minimum(model))
    return loaded, next(tmp_path.glob("*.safetensors")), x, model(x)


def is_mapped(model):
    with ops.staged([model[0].weight.codes.handle], None) as (codes,):
        stager = stager_of(model)
        assert stager.owns(codes)
        return not 0 <= codes.data_ptr() - stager._transport.memory.data_ptr() < stager.capacity


def test_large_weights_are_read_where_they_lie(streamed):
    model, _, x, expected = streamed
    assert is_mapped(model)
    assert all(same_bits(model(x), expected) for _ in range(4))
    assert error(Definition(model)(x), expected) < 0.02


def test_large_weights_share_a_launch_where_the_budget_holds_two_such(streamed, tmp_path):
    least, _, x, _ = streamed
    runs = [
        Definition(each) for each in (least, load(wide(), tmp_path, device="cpu", budget="5MB"), load(wide(), tmp_path))
    ]
    assert all(same_bits(run(x), runs[-1](x)) for run in runs)
    waits = [run.units[0].calls(ops.WAIT) for run in runs]
    assert [[len(wait.args[0]) for wait in own] for own in waits] == [[1] * 5, [2, 2, 1], []]


def test_a_waiting_writer_gets_in_between_two_launches(streamed):
    model, path, _, _ = streamed
    handles = [model[0].weight.codes.handle]
    with ops.sessions(handles):
        with ops.staged(handles, None):
            writer = threading.Thread(target=os.truncate, args=(path, 0))
            writer.start()
            writer.join(0.2)
        with contextlib.suppress(errors.OffloadError), ops.staged([model[1].weight.codes.handle], None):
            pass
        writer.join(5)
        assert not writer.is_alive()


def test_only_a_launchs_pages_are_in_memory(streamed):
    model, path, x, _ = streamed

    def resident():
        maps = Path("/proc/self/smaps").read_text()
        return sum(map(int, re.findall(rf"(?s){path.name}\n.*?\nRss: +(\d+) kB", maps)))

    model(x)
    before = resident()
    with ops.staged([model[4].weight.codes.handle], None):
        assert 1024 <= resident() - before <= 4096
    assert resident() == before


def test_a_writer_waits_for_the_launch_and_the_next_call_raises(streamed):
    model, path, x, _ = streamed
    expected = model[0].weight.codes.read()
    with ops.staged([model[0].weight.codes.handle], None) as (codes,):
        writer = threading.Thread(target=os.truncate, args=(path, 0))
        writer.start()
        writer.join(0.2)
        assert writer.is_alive()
        assert torch.equal(codes, expected)
    writer.join()
    with pytest.raises(errors.OffloadError, match="cut short or overwritten"):
        model(x)


def test_a_file_that_is_open_for_writing_is_copied(streamed):
    model, path, x, expected = streamed
    with path.open("r+b"):
        assert all(same_bits(model(x), expected) for _ in range(4))
        assert not is_mapped(model)


def test_another_users_file_is_copied(streamed, monkeypatch):
    def refuse(descriptor, command, *args, allow=fcntl.fcntl):
        if command == fcntl.F_SETLEASE:
            raise PermissionError(13, "Permission denied")
        return allow(descriptor, command, *args)

    model, _, x, expected = streamed
    monkeypatch.setattr(fcntl, "fcntl", refuse)
    assert all(same_bits(model(x), expected) for _ in range(2))
    assert not is_mapped(model)


def test_a_model_that_fits_stops_reading_its_file(streamed, tmp_path):
    _, path, x, expected = streamed
    model = load(wide(), tmp_path, device="cpu", budget="20MB")
    assert all(same_bits(model(x), expected) for _ in range(3))
    os.truncate(path, 0)
    assert same_bits(model(x), expected)
