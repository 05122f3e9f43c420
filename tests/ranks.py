"""Four real processes on gloo over loopback, which stay up between tests."""

import contextlib
import datetime
import functools
import importlib
import multiprocessing
import os
import sys
import tempfile
import traceback

import torch
import torch.distributed as dist
from harness import quantizing_any_size, without_kernels
from torch.distributed.fsdp import fully_shard

WORLD = 4


class Ranks:
    def __init__(self):
        context, self.folder = multiprocessing.get_context("spawn"), tempfile.TemporaryDirectory()
        pipes = [context.Pipe() for _ in range(WORLD)]
        self.pipes = [ours for ours, _ in pipes]
        self.processes = [
            context.Process(target=_serve, args=(rank, self.folder.name, theirs), daemon=True)
            for rank, (_, theirs) in enumerate(pipes)
        ]
        for process in self.processes:
            process.start()

    def __call__(self, function, *args, kernels=False):
        """Calls a function on every rank, and fails if any rank raises or hangs."""
        for pipe in self.pipes:
            pipe.send((function.__module__, function.__name__, args, kernels))
        for rank, pipe in enumerate(self.pipes):
            assert pipe.poll(300), f"rank {rank} hangs"
        failures, results = zip(*(pipe.recv() for pipe in self.pipes), strict=True)
        assert not any(failures), "\n".join(dict.fromkeys(filter(None, failures)))
        return results

    def close(self):
        for process in self.processes:
            process.kill()
        self.folder.cleanup()


def _serve(rank, folder, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(WORLD)}
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    timeout = datetime.timedelta(seconds=240)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, WORLD, rank)
    while True:
        module, name, args, kernels = pipe.recv()
        torch.manual_seed(0)
        torch._dynamo.reset()
        try:
            with quantizing_any_size(), contextlib.nullcontext() if kernels else without_kernels():
                pipe.send((None, getattr(importlib.import_module(module), name)(*args)))
        except BaseException:
            traceback.print_exc(file=sys.stderr)
            pipe.send((traceback.format_exc(), None))


@functools.cache
def mesh(*shape):
    return dist.init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])


def blocks_of(model):
    lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList | torch.nn.Sequential)]
    return list(lists[0])


def shard(model, on=None, **settings):
    for module in (*blocks_of(model), model):
        fully_shard(module, mesh=on or mesh(2, 2), **settings)
    return model
