import os
import threading

import pytest
import torch
from harness import Definition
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
    assert torch.allclose(Definition(model)(x), expected, atol=1e-3)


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


def test_a_model_that_fits_stops_reading_its_file(streamed, tmp_path):
    _, path, x, expected = streamed
    model = load(wide(), tmp_path, device="cpu", budget="20MB")
    assert all(same_bits(model(x), expected) for _ in range(3))
    os.truncate(path, 0)
    assert same_bits(model(x), expected)
