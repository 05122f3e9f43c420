"""Reads and edits source code that Inductor has written, where Inductor offers no hook.

Each function depends on the exact text, and raises if that text is missing where it must be.
tests/lowering/test_generated_code.py checks each against the installed torch.
"""

import ast
import itertools
import re

import torch

from quantpass.errors import UnsupportedTorchError

_INPUT_CHECK = "__check_inputs_outputs(input_handles, output_handles);"


def with_processor_stamp(wrapper: str, stamp: str) -> str:
    """Starts each C++ kernel of a Python wrapper with `stamp`."""
    return _replaced(
        wrapper, r"async_compile\.cpp_pybinding\(.*'''", rf"\g<0>{stamp}", may_be_missing='extern "C"' not in wrapper
    )


def without_size_checks(wrapper: str) -> str:
    """Drops a CPU wrapper's checks of its inputs' sizes. Dynamo's guards have made them, and they slow decoding."""
    checks = re.compile(r"(?m)^( +)assert_size_stride(_grouped)?\(\(?(arg|w)\d.*")
    return checks.sub(r"\1pass", wrapper) if "= empty_strided_cpu(" in wrapper else wrapper


def with_kept_binaries(wrapper: str) -> str:
    """Makes a Python wrapper get its C++ kernels from binaries.py."""
    start = r"\g<0>\nfrom quantpass.lowering.binaries import Kernels\ncpp_kernels = Kernels()"
    wrapper = _replaced(wrapper, r"(?m)^async_compile = .*", start)
    wrapper = _replaced(wrapper, r"(?m)^async_compile\.wait\(", r"cpp_kernels.load(globals())\n\g<0>")
    return _replaced(wrapper, r"async_compile\.cpp_pybinding\(", "cpp_kernels.add(", may_be_missing=True)


def with_name(kernel: str, name: str) -> str:
    """Renames a C++ kernel. Inductor calls each one `kernel`."""
    return _replaced(kernel, r'(extern "C"[^(]*\b)kernel\(', rf"\g<1>{name}(")


def can_share_a_file(kernel: str) -> bool:
    """Whether a C++ kernel defines nothing before itself but our headers. Inductor's own templates have helpers."""
    before = kernel.partition('extern "C"')[0]
    return "QP_PRELUDE_H" in before or "{" not in before


def with_package_checks(wrapper: str) -> str:
    """Makes an AOTInductor wrapper call the two functions of exporting/guards.cpp.jinja."""
    wrapper = _replaced(wrapper, r": AOTInductorModelBase\([^{]*\{", r"\g<0>\n    ::quantpass::check_processor();")
    return _replaced(wrapper, re.escape(_INPUT_CHECK), r"::quantpass::check_inputs(input_handles);\n    \g<0>")


def with_wide_indices(defines: str) -> str:
    """Makes a Triton template's offsets 64 bits wide."""
    return _replaced(defines, r"(INDEX_DTYPE : tl\.constexpr = tl\.int)(32|64)", r"\g<1>64")


def with_own_functions(loops: str) -> str:
    """Sends fp32 erf and tanh, which are most of a GELU, to kernels/functions.h. It does them several times faster."""
    if re.search(r"\bdouble\b", loops):
        return loops
    return _replaced(loops, r"\b(tmp\d+)\.(erf|tanh)\(\)", r"qp::on_lanes<qp::\2>(\1)", may_be_missing=True)


def split_kernels(wrapper: str) -> tuple[dict[str, str], str]:
    """The source of each kernel that a Python wrapper defines, by its name, and the wrapper without them.

    A kernel is a string that is given to a builder, or from torch 2.16 on a Triton function after its own imports.
    """
    lines, sources, own = wrapper.splitlines(keepends=True), {}, list[ast.stmt]()
    for statement in ast.parse(wrapper).body:
        own.append(statement)
        match statement:
            case ast.Assign([ast.Name("async_compile")]):
                own = []
            case ast.Assign(
                [ast.Name(name)], ast.Call(ast.Attribute(ast.Name("async_compile" | "cpp_kernels")), [_, text, *_])
            ):
                sources[name], own = ast.literal_eval(text), [statement]
            case ast.FunctionDef(name, decorator_list=[ast.Call(ast.Attribute(ast.Name("triton_heuristics"))), *_]):
                own = list(itertools.dropwhile(lambda each: not isinstance(each, ast.Import), own))
                sources[name] = "".join(lines[own[0].lineno - 1 : statement.end_lineno])
            case _:
                continue
        while own:
            if not isinstance(part := own.pop(), ast.Import | ast.ImportFrom):  # The wrapper uses the imports too.
                first = min(each.lineno for each in (part, *getattr(part, "decorator_list", ())))
                lines[first - 1 : part.end_lineno] = [""] * len(lines[first - 1 : part.end_lineno])
    if left := re.search(r'@triton_heuristics\.\w+|extern "C"', rest := "".join(lines)):
        raise unknown_code(f"a kernel with {left[0]} is defined in a new way")
    return sources, rest


def unknown_code(finding: str) -> UnsupportedTorchError:
    return UnsupportedTorchError(
        f"torch {torch.__version__} writes code that quantpass does not know: {finding}. "
        "Install a released version of torch, or upgrade quantpass."
    )


def _replaced(source: str, pattern: str, replacement: str, may_be_missing: bool = False) -> str:
    source, count = re.subn(pattern, replacement, source)
    if not count and not may_be_missing:
        raise unknown_code(f"nothing matches {pattern!r}")
    return source
