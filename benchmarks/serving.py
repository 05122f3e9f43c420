"""Tokens a second for SmolLM2: in vLLM beside its own formats, or through `quantpass serve`."""

import argparse
import concurrent.futures
import contextlib
import functools
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

from tabulate import tabulate

from benchmarks.peers.cases import SMOL
from quantpass.tools import timing

_NEW = 64
_QUANTPASS = [sys.executable, "-m", "quantpass"]
# Each contender, with the options that convert it. The first is the baseline.
_IN_VLLM = {
    "bf16": None,
    "fp32": None,
    "vLLM's W8A8": ["--format", "compressed-tensors"],
    "quantpass int8": [],
    "quantpass int4": ["--dtype", "int4"],
}
_ON_THIS_MACHINE = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
_ON_THIS_MACHINE |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
# For each contender and number of requests, a call that gives the seconds which a token takes.
Timers = dict[tuple[str, int], Callable[[], float]]
_engine: Any = None  # in a contender's own process


def _messages(number: int) -> Any:
    return [{"role": "user", "content": f"Write a long story about the number {number}."}]


def _start_engine(model: str, dtype: Any) -> None:
    global _engine
    os.environ.update(_ON_THIS_MACHINE)
    import vllm

    _engine = vllm.LLM(
        model, dtype=dtype, max_model_len=512, kv_cache_memory_bytes=400 << 20, enable_prefix_caching=False
    )


def _time_engine(requests: int) -> float:
    import vllm

    time.sleep(0.3)  # The last contender's threads still spin.
    sampling = vllm.SamplingParams(temperature=0, max_tokens=_NEW, ignore_eos=True)
    chats = list(map(_messages, range(requests)))
    return timing.seconds(lambda: _engine.chat(chats, sampling, use_tqdm=False)) / (requests * _NEW)


@contextlib.contextmanager
def in_vllm() -> Iterator[Timers]:
    def ask(process: concurrent.futures.Executor, requests: int) -> float:
        return process.submit(_time_engine, requests).result()

    with contextlib.ExitStack() as stack:
        timers: Timers = {}
        for name, options in _IN_VLLM.items():
            model = SMOL if options is None else stack.enter_context(tempfile.TemporaryDirectory())
            if options is not None:
                subprocess.run([*_QUANTPASS, "convert", SMOL, model, *options], check=True, stdout=subprocess.DEVNULL)
            dtype = "float32" if name == "fp32" else "bfloat16"
            process = concurrent.futures.ProcessPoolExecutor(
                1, multiprocessing.get_context("spawn"), _start_engine, (model, dtype)
            )
            stack.enter_context(process)
            timers |= {(name, requests): functools.partial(ask, process, requests) for requests in (1, 16)}
        yield timers


@contextlib.contextmanager
def in_our_server() -> Iterator[Timers]:
    import openai

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")

    def tokens(number: int) -> int:
        answer: Any = client.chat.completions.create(
            model=SMOL, messages=_messages(number), max_tokens=_NEW, temperature=0
        )
        return answer.usage.completion_tokens

    def time_clients(count: int) -> float:
        with concurrent.futures.ThreadPoolExecutor(count) as threads:
            start, total = time.perf_counter(), sum(threads.map(tokens, range(count)))
        return (time.perf_counter() - start) / total

    command = [*_QUANTPASS, "serve", SMOL, "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as server:
        try:
            if not any("Uvicorn running" in line for line in server.stderr or ()):
                raise SystemExit("The server did not start. Run quantpass serve to see why.")
            yield {("quantpass serve", count): functools.partial(time_clients, count) for count in (1, 8)}
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    parser.add_argument("server", choices=["vllm", "serve"])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    with in_vllm() if options.server == "vllm" else in_our_server() as timers:
        timing.in_turn(timers, 1)
        times = timing.in_turn(timers, options.rounds)
    rows = []
    for (name, requests), own in times.items():
        baseline = times.get(("bf16", requests)) or times[name, 1]
        rows.append([name, requests, f"{1 / statistics.median(own):.0f}", f"{timing.speedup(baseline, own):.2f}x"])
    headers = ["", "requests", "tokens a second", "over bf16" if options.server == "vllm" else "over one request"]
    print(tabulate(rows, headers, "github"))


if __name__ == "__main__":
    main()
