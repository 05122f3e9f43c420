"""Compiles an emitted Triton kernel for its target, and reads the result with the tools that Triton ships."""

import dataclasses
import functools
import re
import subprocess
import tempfile
from typing import Any
from unittest import mock

import triton
from torch._inductor.codecache import PyCodeCache
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from quantpass.lowering import generated_code


@dataclasses.dataclass(frozen=True)
class MachineCode:
    ptx: str
    binary: bytes = dataclasses.field(repr=False)
    shared_bytes: int
    warps: int

    @classmethod
    def of(cls, source: ASTSource, capability: int, **options: Any) -> "MachineCode":
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options | {"sanitize_overflow": False})
        return cls(compiled.asm["ptx"], compiled.asm["cubin"], compiled.metadata.shared, compiled.metadata.num_warps)

    @property
    def registers(self) -> int:
        return int(_found(r"REG:(\d+)", self._usage)[0])

    @property
    def spill_bytes(self) -> int:
        """Each thread's stack, which is where the values go that the registers cannot hold."""
        return int(_found(r"STACK:(\d+)", self._usage)[0])

    @functools.cached_property
    def instructions(self) -> list[str]:
        """The name of each instruction, such as "IDP" or "BAR", without the padding at the end."""
        names = _found(r"^\s+/\*[0-9a-f]+\*/\s+(?:@\S+ )?(\w+)", self._dump("--dump-sass"))
        return [name for name in names if name != "NOP"]

    @functools.cached_property
    def _usage(self) -> str:
        return self._dump("--dump-resource-usage")

    def _dump(self, option: str) -> str:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.binary)
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def load_kernel(source: str) -> Any:
    """Inductor's launcher for a kernel, with nothing compiled. It has `.fn` and `.configs`."""
    name = _found(r"^def (triton_\w+)\(", source)[-1]
    with mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"):
        # The comment keeps this module apart from one that a real GPU loads from the same source.
        return getattr(PyCodeCache.load(f"{source}\n# no driver\n"), name)


@functools.lru_cache(maxsize=256)
def compile_kernel(source: str) -> MachineCode:
    """Uses the first launch configuration. Our templates have only one."""
    kernel = load_kernel(source)
    meta, launch = kernel.triton_meta, kernel.configs[0]
    alignment = meta["configs"][0]  # Without it, loads are neither vectorized nor pipelined.
    return MachineCode.of(
        ASTSource(kernel.fn, meta["signature"], meta["constants"] | launch.kwargs, alignment),
        kernel.device_props.cc,
        num_warps=launch.num_warps,
        num_stages=launch.num_stages,
        enable_fp_fusion=meta.get("enable_fp_fusion", True),
    )


def _found(pattern: str, text: str) -> list[str]:
    if not (matches := re.findall(pattern, text, re.MULTILINE)):
        raise generated_code.unknown_code(f"nothing matches {pattern!r}")
    return matches
