"""Puts checks into a package's own C++, so that they hold wherever it is loaded: of its inputs, and of the processor.

AOTInductor's checks are off unless the environment asks, and then they refuse a batch of one.
"""

import contextlib
import functools
import subprocess
from collections.abc import Iterator
from importlib import resources
from typing import Any
from unittest import mock

import jinja2
import sympy
from torch._inductor import codecache, cpp_builder
from torch._inductor.codegen.cpp_utils import cexpr

from quantpass.core import compat
from quantpass.lowering import generated_code

# Extensions that a compiler may use unasked, or that our kernels choose by: each one's macro, and its bit in CPUID
# as (leaf, subleaf, register, bit). Up to AVX2, and AVX-512's base, are covered by the x86-64 levels.
EXTENSIONS = {
    "avx2": ("__AVX2__", 7, 0, 1, 5),
    "avx512": ("__AVX512F__", 7, 0, 1, 16),
    "avx512_vnni": ("__AVX512VNNI__", 7, 0, 2, 11),
    "avx_vnni": ("__AVXVNNI__", 7, 1, 0, 4),
    "avx512_bf16": ("__AVX512BF16__", 7, 1, 0, 5),
    "avx512_fp16": ("__AVX512FP16__", 7, 0, 3, 23),
    "avx512_vbmi": ("__AVX512VBMI__", 7, 0, 2, 1),
    "avx512_vbmi2": ("__AVX512VBMI2__", 7, 0, 2, 6),
    "avx512_bitalg": ("__AVX512BITALG__", 7, 0, 2, 12),
    "avx512_vpopcntdq": ("__AVX512VPOPCNTDQ__", 7, 0, 2, 14),
    "avx512_ifma": ("__AVX512IFMA__", 7, 0, 1, 21),
    "gfni": ("__GFNI__", 7, 0, 2, 8),
    "amx": ("__AMX_TILE__", 7, 0, 3, 24),
}
# Arm's extensions: each one's macro, and its entry and bit in the auxiliary vector.
ARM_EXTENSIONS = {
    "atomics": ("__ARM_FEATURE_ATOMICS", 16, 8),
    "fp16": ("__ARM_FEATURE_FP16_VECTOR_ARITHMETIC", 16, 10),
    "dotprod": ("__ARM_FEATURE_DOTPROD", 16, 20),
    "sve": ("__ARM_FEATURE_SVE", 16, 22),
    "sve2": ("__ARM_FEATURE_SVE2", 26, 1),
    "i8mm": ("__ARM_FEATURE_MATMUL_INT8", 26, 13),
    "bf16": ("__ARM_FEATURE_BF16", 26, 14),
}


def native_extensions() -> list[str]:
    """The extensions that a build for this processor needs."""
    command = [cpp_builder.get_cpp_compiler(), "-march=native", "-dM", "-E", "-x", "c++", "/dev/null"]
    macros = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    return [name for table in (EXTENSIONS, ARM_EXTENSIONS) for name, (macro, *_) in table.items() if macro in macros]


@contextlib.contextmanager
def guarding() -> Iterator[None]:
    """AOTInductor has no hook for its wrapper's source, so this takes that on its way to the compiler."""
    original = codecache.AotCodeCompiler.compile

    def guarded(graph: Any, wrapper: str, *rest: Any, **settings: Any) -> Any:
        return original(graph, _with_guards(graph, wrapper), *rest, **settings)

    with mock.patch.object(codecache.AotCodeCompiler, "compile", guarded):
        yield


def _with_guards(graph: Any, wrapper: str) -> str:
    inputs, symbols = [], dict[sympy.Symbol, str]()
    for position, name in enumerate(graph.graph_inputs):
        if (tensor := graph.graph_inputs_original.get(name)) is not None and hasattr(tensor, "get_layout"):
            inputs.append(_described(graph, position, tensor.get_layout(), name in graph.mutated_inputs, symbols))
    for given in inputs:  # Only now are all the symbols bound.
        given["sizes"] = [cexpr(size) if size.free_symbols <= symbols.keys() else -1 for size in given["sizes"]]
    bounds = {symbol: compat.size_range(graph.sizevars.shape_env, symbol) for symbol in symbols}
    values = {"inputs": inputs, "count": len(graph.graph_inputs), "symbols": symbols, "bounds": bounds}
    declarations = (
        "namespace quantpass { static void check_processor(); static void check_inputs(struct AtenTensorOpaque**); }\n"
    )
    return (
        "struct AtenTensorOpaque;\n"
        + declarations
        + generated_code.with_package_checks(wrapper)
        + _template().render(values, x86=EXTENSIONS, arm=ARM_EXTENSIONS)
    )


def _described(graph: Any, position: int, layout: Any, is_written: bool, symbols: dict[Any, str]) -> dict[str, Any]:
    """Adds each symbol that this input is the first to have as a size."""
    sizes = [sympy.sympify(graph.sizevars.simplify(size)) for size in layout.size]
    for axis, size in enumerate(sizes):
        if size.is_Symbol:
            symbols.setdefault(size, f"{position}, {axis}")
    strides = [compat.size_hint(graph.sizevars, stride) for stride in layout.stride]
    return {
        "position": position,
        "sizes": sizes,
        "order": sorted(range(len(sizes)), key=lambda axis: (strides[axis], sizes[axis] != 1)),
        "dtype": str(layout.dtype).removeprefix("torch."),
        "device": layout.device.type,
        "is_written": is_written,
    }


@functools.cache
def _template() -> jinja2.Template:
    source = (resources.files(__package__) / "guards.cpp.jinja").read_text(encoding="utf-8")
    return jinja2.Template(source, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined)
