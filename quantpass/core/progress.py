"""Tells a person at a terminal that a long compilation is still going on."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

QUIET_SECONDS = 3.0
_stages: dict[int, list[str]] = {}  # of each thread, outermost first


@contextlib.contextmanager
def shown(stage: str) -> Iterator[None]:
    """After a few seconds, one line on standard error names the stages under way. It is erased at the end."""
    stages = _stages.setdefault(thread := threading.get_ident(), [])
    with _ticking(stages) if not stages and sys.stderr and sys.stderr.isatty() else contextlib.nullcontext():
        stages.append(stage)
        try:
            yield
        finally:
            stages.pop()
            if not stages:
                del _stages[thread]


@contextlib.contextmanager
def _ticking(stages: list[str]) -> Iterator[None]:
    start, done, stream = time.monotonic(), threading.Event(), sys.stderr

    def tick() -> None:
        if done.wait(QUIET_SECONDS):
            return
        while True:
            line = f"quantpass: {', '.join(stages[-2:])} ({time.monotonic() - start:.0f} s)"
            print(f"\r{line[:79]}\x1b[K", end="", file=stream, flush=True)
            if done.wait(0.5):
                print("\r\x1b[K", end="", file=stream, flush=True)
                return

    (ticker := threading.Thread(target=tick, name="quantpass progress", daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
