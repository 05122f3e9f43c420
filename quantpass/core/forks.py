"""A forked child has only the thread that forked. Whatever the others had locked stays locked in it."""

import contextlib
import os
import threading
from collections.abc import Iterator

from quantpass.errors import ForkError

_builders: list[int] = []  # the threads that are within `building`
_interrupted = [False]


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Surrounds an import or a compilation. Raises in a child that was forked while another thread was in one."""
    if _interrupted[0]:
        raise ForkError(
            "This process was forked while another thread was building a kernel, so it can build none itself. "
            "Call the model once before you fork, or use multiprocessing's 'spawn' method."
        )
    _builders.append(thread := threading.get_ident())
    try:
        yield
    finally:
        _builders.remove(thread)


def _after_fork() -> None:
    _interrupted[0] |= any(thread != threading.get_ident() for thread in _builders)


os.register_at_fork(after_in_child=_after_fork)
