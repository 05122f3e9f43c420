"""Builds a graph's C++ kernels a few to a file, and keeps them in core/kernel_cache.py.

Most of the time that g++ takes for one kernel goes to torch's headers. And Inductor's own names hold the compiler's
command line, so it runs the compiler even to find a kernel that it already has.
"""

import functools
import math
import operator
import os
import secrets
import sysconfig
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from torch._inductor import config
from torch._inductor.codecache import CppPythonBindingsCodeCache

from quantpass.core import compat, kernel_cache, processor
from quantpass.lowering import generated_code

_KERNELS_PER_FILE = 5
# Precompiling torch's headers costs as much as reading them for three files, so a first model goes without.
_KEPT_BEFORE_PRECOMPILING = 32
_BINDING_HEADERS = "#define PY_SSIZE_T_CLEAN\n" + "".join(
    f"#include <{name}>\n" for name in ("Python.h", "sstream", "cstdlib", "cerrno", "cstdint", "stdexcept")
)


class _Kernel(NamedTuple):
    types: list[str]
    source: str
    path: Path  # a link to the library that holds it

    @property
    def name(self) -> str:
        return "kernel_" + self.path.name.partition(".")[0]

    def code(self) -> str:
        """The kernel under its own name, with Inductor's Python binding for it."""
        binder = CppPythonBindingsCodeCache
        arguments = ", ".join(
            f"parse_arg<{kind.replace('const ', '')}>(args, {i})" for i, kind in enumerate(self.types)
        )
        call = f"::{self.name}({arguments}); Py_RETURN_NONE;"
        binding = binder.suffix_template.format(
            arg_len=len(self.types), call_entry_func=call, entry_func=self.name, extra_parse_arg=""
        )
        kernel = generated_code.with_name(self.source, self.name)
        return f"{kernel}\n{_BINDING_HEADERS}namespace of_{self.name} {{{binding}}}\n"

    def load(self) -> Any:
        loader: Any = type("Loader", (CppPythonBindingsCodeCache,), {"entry_function": self.name})
        return getattr(loader._load_library(str(self.path), "quantpass"), self.name)


class _Library(CppPythonBindingsCodeCache):
    """Builds a source as Inductor would build a kernel. Loading it gives its path."""

    @classmethod
    def _load_library(cls, path: str, key: str) -> Path:
        return Path(path)


class Kernels:
    """A generated wrapper calls `add` for each C++ kernel, and then `load` once."""

    def __init__(self) -> None:
        settings = [
            item
            for item in config.get_config_copy().items()
            if item[0].startswith("cpp.") and item[0] not in ("cpp.cxx", "cpp.vec_isa_ok")
        ]
        self.key = settings, sysconfig.get_config_var("SOABI"), os.environ.get("ATEN_CPU_CAPABILITY")

    def add(self, types: list[str], source: str) -> _Kernel:
        return _Kernel(types, source, kernel_cache.path_for(source, types, self.key).with_suffix(".kernel.so"))

    def load(self, scope: dict[str, Any]) -> None:
        """Builds the kernels among a wrapper's globals that the cache lacks, and puts its function in each's place."""
        kernels = {name: value for name, value in scope.items() if isinstance(value, _Kernel)}
        if missing := _missing(kernels.values()):
            (folder := compat.cache_folder()).mkdir(exist_ok=True)
            with FileLock(folder / f"{missing[0].name}.lock"):  # The ranks of one job all want the same kernels.
                _build(_missing(missing))
        scope.update({name: kernel.load() for name, kernel in kernels.items()})


def _missing(kernels: Iterable[_Kernel]) -> list[_Kernel]:
    is_whole = functools.cache(kernel_cache.is_whole)  # Several kernels are links to one library.
    return list({kernel.path: kernel for kernel in kernels if not is_whole(kernel.path.resolve())}.values())


def _build(kernels: list[_Kernel]) -> None:
    jobs = min(processor.usable_cores(), config.compile_threads or 1)
    sharing = [kernel for kernel in kernels if generated_code.can_share_a_file(kernel.source)]
    count = min(math.ceil(len(sharing) / _KERNELS_PER_FILE), jobs)
    # Attention takes as long to build as a block's other kernels, and shares no code with them.
    rest = [each for each in sharing if " qp::attention" not in each.source]
    if count < jobs and len(rest) == len(sharing) - 1:
        sharing, count = rest, min(count, len(rest))
    sharing.sort(key=lambda kernel: "cpp_prefix.h" in kernel.source)  # so that few files read torch's headers
    groups = [sharing[len(sharing) * i // count : len(sharing) * (i + 1) // count] for i in range(count)]
    groups += [[each] for each in kernels if each not in sharing]
    is_busy = len(list(compat.cache_folder().glob("*.kernel.so"))) >= _KEPT_BEFORE_PRECOMPILING
    # Inductor trusts any output that it finds for a source, even half of one. It has never seen this comment.
    unique = f"// {secrets.token_hex()}\n"
    with config.patch(cpp_cache_precompile_headers=is_busy and config.cpp_cache_precompile_headers):
        builds = [_Library.load_async(unique + "".join(map(_Kernel.code, group))) for group in groups]
    with ThreadPoolExecutor(jobs, "quantpass") as pool:
        for group, library in zip(groups, pool.map(operator.call, builds), strict=True):
            kernel_cache.keep(library, [kernel.path for kernel in group])
            library.unlink()
