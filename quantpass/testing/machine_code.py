"""Compiles an emitted Triton kernel for its target, with the ptxas that Triton ships."""

import functools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import triton
from torch._inductor.codecache import PyCodeCache
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


class MachineCode(NamedTuple):
    ptx: str
    registers: int
    spill_bytes: int
    shared_bytes: int


def load_kernel(source: str) -> Any:
    """Inductor's launcher for a kernel, with nothing compiled. It has `.fn` and `.configs`."""
    name = re.findall(r"^def (triton_\w+)\(", source, re.MULTILINE)[-1]
    with mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"):
        # The comment keeps this module apart from one that a real GPU loads from the same source.
        return getattr(PyCodeCache.load(f"{source}\n# no driver\n"), name)


@functools.lru_cache(maxsize=256)
def compile_kernel(source: str) -> MachineCode:
    """Uses the first launch configuration. Our templates have only one."""
    kernel = load_kernel(source)
    meta, launch = kernel.triton_meta, kernel.configs[0]
    alignment = meta["configs"][0]  # Without it, loads are neither vectorized nor pipelined.
    compiled = triton.compile(
        ASTSource(kernel.fn, meta["signature"], meta["constants"] | launch.kwargs, alignment),
        GPUTarget("cuda", kernel.device_props.cc, 32),
        {
            "num_warps": launch.num_warps,
            "num_stages": launch.num_stages,
            "enable_fp_fusion": meta.get("enable_fp_fusion", True),
            "sanitize_overflow": False,
        },
    )
    ptx = compiled.asm["ptx"]
    report = _assemble(ptx)
    registers = int(re.findall(r"Used (\d+) registers", report)[0])
    spilled = sum(int(count) for count in re.findall(r"(\d+) bytes spill stores", report))
    return MachineCode(ptx, registers, spilled, compiled.metadata.shared)


def _assemble(ptx: str) -> str:
    """ptxas's report on a kernel's resources."""
    target = re.findall(r"^\.target (\w+)", ptx, re.MULTILINE)[0]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [triton.knobs.nvidia.ptxas.path, "--verbose", "--gpu-name", target, "kernel.ptx"]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
