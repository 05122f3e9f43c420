"""One contender on one case, in its own process. So its memory is its own, and its settings reach no other."""

import importlib
import multiprocessing
import os
import sys
import time
import traceback
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks import memory
from benchmarks.peers.cases import ONE_CALL, Case, Job
from benchmarks.peers.contenders import CONTENDERS
from quantpass.tools import timing

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "torch._inductor.compile_fx", "transformers.modeling_utils"])


class Worker:
    def __init__(self, name: str, case: Case, folder: Path, threads: int, checkout: Path | None = None) -> None:
        """With a `checkout`, the process imports quantpass from there."""
        context: Any = _CONTEXT if checkout is None else multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(name, case, folder, threads, theirs))
        with mock.patch("sys.path", sys.path if checkout is None else [_holding_package(checkout, folder), *sys.path]):
            self.process.start()
        theirs.close()
        self.output, self.peak_bytes = self._reply()

    def seconds(self) -> float:
        time.sleep(0.05)  # The last rival's threads are still spinning.
        self.pipe.send(None)
        return self._reply()

    def close(self) -> None:
        self.process.kill()

    def _reply(self) -> Any:
        try:
            reply = self.pipe.recv()
        except EOFError:
            reply = "its process ended"
        if isinstance(reply, str):
            raise ChildProcessError(reply)
        return reply


def _holding_package(checkout: Path, folder: Path) -> str:
    """A folder with that checkout's package and nothing else, so that the benchmark's own code stays this one."""
    (link := folder / "before" / "quantpass").parent.mkdir(exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to((checkout / "quantpass").resolve(strict=True))
    return str(link.parent.absolute())


@torch.no_grad()
def _serve(name: str, case: Case, folder: Path, threads: int, pipe: Any) -> None:
    log = os.open(folder / "log.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    try:
        os.environ["CI"] = os.environ["NNCF_CI"] = "true"  # These turn OpenVINO's telemetry off.
        torch.set_num_threads(threads)
        importlib.import_module(CONTENDERS[name].needs[0] if CONTENDERS[name].needs else "torch")
        before = memory.settled("VmRSS")
        run = CONTENDERS[name].prepare(Job.of(case), folder, threads)
        run()
        output, first = torch.as_tensor(run()).clone().numpy(), timing.seconds(run)
        pipe.send((output, memory.settled("VmRSS") - before + memory.added_peak(run)))
        while True:
            pipe.recv()
            if case.kind in ONE_CALL and case.batch == 1 and first < 0.2:
                run()  # A call this short would mostly time the caches that the rivals emptied.
            pipe.send(timing.seconds(run))
    except Exception as error:
        traceback.print_exc()
        pipe.send(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")
