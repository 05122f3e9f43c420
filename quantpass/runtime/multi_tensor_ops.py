"""Makes torch's `_foreach` ops and fused optimizers clear the copy-on-write mark on a GPU, as every other write does.

Their CUDA kernels ask for read-only pointers, and write through those. A fused optimizer, or a `_foreach` op on
`.data`, does not raise the weight's version either, so nothing else would show the write. Results do not change.
"""

import functools
import warnings
from typing import Any

import torch

from quantpass.core import compat


@functools.cache
def report_writes() -> torch.library.Library:
    """Puts a request for writable pointers in front of each such kernel, for as long as the result lives."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # torch warns whenever a kernel is wrapped.
        for op in compat.multi_tensor_writes():
            kernel = functools.partial(_run, torch.library.get_kernel(op, "CUDA"))
            library.impl(op, kernel, "CUDA", with_keyset=True)
    return library


def _run(kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    for weight in args[0]:  # The other lists are gradients and an optimizer's state.
        weight.data_ptr()
    return kernel.call_boxed(keys, *args, **kwargs)
