"""These fail if torch renames a function or a variable that core/call_stack.py looks for."""

import inspect

import blocks
import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import Shard, distribute_tensor

from quantpass.core import call_stack


def variables(function):
    code = inspect.unwrap(function).__code__
    return {*code.co_varnames, *code.co_cellvars}


def test_torchs_sharding_functions_have_the_variables_that_are_read():
    assert {"self", "chunks"} <= variables(FSDPParam._init_sharded_param)
    assert {"self", "req"} <= variables(FileSystemReader.read_data)
    assert "device_mesh" in variables(distribute_tensor)
    assert {"self", "mesh", "mesh_dim", "src_data_rank"} <= variables(Shard._shard_tensor)


def test_a_users_function_of_the_same_name_is_not_taken_for_torchs():
    def distribute_tensor():
        return call_stack.mesh_being_distributed_over()

    assert distribute_tensor() is None


@pytest.mark.parametrize("way", ["module", "in place", "method"])
def test_the_compiled_model_is_found_from_a_backend(way):
    found = []

    def backend(module, inputs):
        found.append(call_stack.compiled_model())
        return module

    model = blocks.gelu_block(8)
    if way == "in place":
        model.compile(backend=backend)
    call = {"module": model, "method": model.forward}.get(way)
    (torch.compile(call, backend=backend) if call else model)(torch.randn(2, 8))
    assert found == [model]
    assert call_stack.compiled_model() is None
