"""Builds C++ into libraries, without Inductor. A library that has been built loads again with no compiler."""

import ctypes
import functools
import os
import platform
import shutil
import subprocess
import tempfile
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from quantpass.core import compat, forks, kernel_cache, processor, progress
from quantpass.core.formats import FLOATS, Format, Grouped
from quantpass.errors import MissingCompilerError

KERNELS = Path(__file__).parent.parent / "lowering" / "cpu" / "kernels"
# Best first. Each header is empty unless the compiler's flags allow it and none before it applied.
INSTRUCTION_SETS = ("isa_avx512_vnni.h", "x86_256.h", "isa_avx_vnni.h", "isa_avx2.h", "isa_arm_dot.h", "isa_portable.h")
GEMM = ("formulas.h", "grouped.h", "tiles.h", "operands.h", "dots.h", "panels.h", "tiled_gemm.h", "gemm.h")
CHAIN = ("quantize.h", *GEMM, "held.h", "chain.h")
IMAGES = (
    *CHAIN[:-1],
    *("images.h", "windows.h", "image_program.h", "image_output.h", "convolution.h", "pooling.h", "image_chain.h"),
)
CACHE = ("quantize.h", "cache_rows.h")
ATTENTION = (
    *CACHE,
    "formulas.h",
    "tiles.h",
    "held.h",
    "heads.h",
    "attention_few.h",
    "attention_fp32.h",
    "attention_bf16.h",
    "attention.h",
)
NO_COMPILER = (
    "quantpass builds its CPU kernels with a C++ compiler, and none was found. Install g++ (on Debian or Ubuntu: "
    "apt install g++), or name another in the CXX environment variable, such as clang++. Or run the model once on a "
    "machine that has one and the same processor, and copy its TORCHINDUCTOR_CACHE_DIR folder here."
)
# Contracting a multiply and an add would change the last bit of a code.
_FLAGS = (
    compat.CPP_STANDARD,
    "-O2",
    "-shared",
    "-fPIC",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fopenmp",
    "-DNDEBUG",
)
_TYPES = {"float32": "float", "bfloat16": "c10::BFloat16", "float16": "c10::Half", "int8": "int8_t", "fp8": "qp::E4M3"}
_lock = threading.Lock()


@functools.cache
def kernel_file(name: str) -> str:
    return (KERNELS / name).read_text(encoding="utf-8")


def headers(names: Sequence[str]) -> str:
    """The named files in the CPU's kernels/ folder, after those that every kernel needs."""
    everywhere = ("prelude.h", *INSTRUCTION_SETS, "isa_amx.h", "vector.h", "functions.h")
    return f"{processor.stamp()}\n" + "".join(map(kernel_file, (*everywhere, *names)))


def type_of(format: Format) -> str:
    """What the kernels call a format's codes."""
    if isinstance(format, Grouped):
        kinds = f"qp::Levels::{format.levels.upper()}, qp::Scale::{format.scale.upper()}"
        return f"qp::Grouped<{kinds}, {format.bits}, {format.group}>"
    return _TYPES[format.name]


def float_rows(dtype: torch.dtype) -> Format:
    """The rows of a weight-only layer of this type. A processor multiplies bf16 or fp32."""
    return FLOATS[dtype if dtype == torch.bfloat16 else torch.float32]


def load_library(source: str, links: Sequence[str] = ()) -> ctypes.CDLL:
    """`links` names the libraries of torch that the source calls."""
    if kernel_cache.is_whole(path := kernel_cache.path_for(source, links, _FLAGS)):
        return ctypes.CDLL(str(path))
    with forks.building(), _lock, tempfile.TemporaryDirectory(prefix="quantpass-") as folder:
        if not kernel_cache.is_whole(path):  # Another thread may have built it meanwhile.
            with progress.shown("building kernels"):
                _build(source, links, built := Path(folder, path.name))
            try:
                kernel_cache.keep(built)
            except OSError as error:
                warnings.warn(
                    f"quantpass cannot keep its kernels in {path.parent} ({error.strerror}), so each process builds "
                    "them again. Set TORCHINDUCTOR_CACHE_DIR to a folder that can be written to.",
                    stacklevel=1,
                )
                path = built
        return ctypes.CDLL(str(path))


def _build(source: str, links: Sequence[str], output: Path) -> None:
    if (compiler := shutil.which(os.environ.get("CXX", "g++"))) is None:
        raise MissingCompilerError(NO_COMPILER)
    root, capability = Path(torch.__file__).parent, torch.backends.cpu.get_cpu_capability().replace(" ", "_")
    flags = [*_FLAGS, "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"]
    flags += [f"-DCPU_CAPABILITY_{capability}", f"-I{root / 'include'}", f"-L{root / 'lib'}"]
    command = [compiler, *flags, "-xc++", "-", "-o", str(output), *(f"-l{name}" for name in links)]
    if (result := subprocess.run(command, input=source, capture_output=True, encoding="utf-8")).returncode:
        raise MissingCompilerError(
            f"{compiler} could not build the kernels. Set CXX to a compiler that Inductor supports, with OpenMP. "
            f"It said:\n{result.stderr[-2000:]}"
        )
