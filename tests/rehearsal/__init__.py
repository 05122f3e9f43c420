"""`pytest --rehearse` runs the tests marked `gpu` on a stand-in for a whole card, in a process of their own.

Tensors really have the device "cuda", so the code under test takes its GPU branches. Their bytes lie in host memory,
torch's ops run on its CPU kernels, and Triton kernels run in the interpreter. Nothing runs asynchronously.
"""

import contextlib
import os

import pytest

from quantpass.core import compat

is_on = False


def install(config):
    """For the whole session, since torch cannot be given its own device guard back."""
    global is_on
    from rehearsal import compiler, runtime, tensors

    # No real card may be served what was compiled for the stand-in.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(compat.cache_folder().with_name("rehearsal"))
    is_on, stack = True, contextlib.ExitStack()
    config.add_cleanup(stack.close)
    for part in (runtime, tensors, compiler):
        stack.enter_context(part.installed())


def thin_out(items):
    """`make test` rehearses one case of a file's grids over targets. The "sm_90" cases run the same kernels."""
    seen = set()
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("target") == "cuda":
            if item.module in seen:
                item.add_marker("slow")
            elif not item.get_closest_marker("slow"):
                seen.add(item.module)


def needs_a_card(reason):
    """Ends a rehearsed test at this line."""
    if is_on:
        pytest.skip(f"rehearsed up to the line that needs a card: {reason}")


def size(on_a_card, rehearsed):
    """The interpreter is too slow for a real layer."""
    return rehearsed if is_on else on_a_card
