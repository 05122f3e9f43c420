"""Builds a graph's C++ kernels a few to a file, and keeps them under names that need no compiler to work out.

Most of the time that g++ takes for one kernel goes to torch's headers. And Inductor's own names hold the compiler's
command line, so it runs the compiler even to find a kernel that it already has.
"""

import functools
import math
import os
import shutil
import sysconfig
from pathlib import Path
from typing import Any, NamedTuple

from torch._inductor import config
from torch._inductor.codecache import CppPythonBindingsCodeCache, LambdaFuture

from quantpass.core import compat, cpp, files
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
    """A generated wrapper calls `add` for each C++ kernel. They are built when Inductor waits for the first."""

    def __init__(self, workers: Any) -> None:
        self.workers, self.missing = workers, dict[Path, _Kernel]()
        settings = [
            item
            for item in config.get_config_copy().items()
            if item[0].startswith("cpp.") and item[0] not in ("cpp.cxx", "cpp.vec_isa_ok")
        ]
        self.key = settings, sysconfig.get_config_var("SOABI"), os.environ.get("ATEN_CPU_CAPABILITY")

    def add(self, types: list[str], source: str) -> Any:
        kernel = _Kernel(types, source, cpp.cache_path(source, types, self.key).with_suffix(".kernel.so"))
        if not kernel.path.exists():
            self.missing[kernel.path] = kernel
        return LambdaFuture(functools.partial(self._built, kernel))

    def _built(self, kernel: _Kernel) -> Any:
        if self.missing:
            missing, self.missing = list(self.missing.values()), {}
            self._build(missing)
        return kernel.load()

    def _build(self, kernels: list[_Kernel]) -> None:
        sharing = [kernel for kernel in kernels if generated_code.can_share_a_file(kernel.source)]
        count = min(math.ceil(len(sharing) / _KERNELS_PER_FILE), os.cpu_count() or 1)
        sharing.sort(key=lambda kernel: "cpp_prefix.h" in kernel.source)  # so that few files read torch's headers
        groups = [sharing[len(sharing) * i // count : len(sharing) * (i + 1) // count] for i in range(count)]
        groups += [[each] for each in kernels if each not in sharing]
        folder = compat.cache_folder()
        is_busy = len(list(folder.glob("*.kernel.so"))) >= _KEPT_BEFORE_PRECOMPILING
        submit = self.workers.submit if len(groups) > 1 else None
        with config.patch(cpp_cache_precompile_headers=is_busy and config.cpp_cache_precompile_headers):
            pending = [_Library.load_async("".join(map(_Kernel.code, group)), submit_fn=submit) for group in groups]
        for group, wait in zip(groups, pending, strict=True):
            with files.replacing(folder, order=Path.is_symlink) as staging:
                shutil.copyfile(library := wait(), staging / library.name)
                for kernel in group:
                    (staging / kernel.path.name).symlink_to(library.name)
