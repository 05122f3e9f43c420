"""Makes a CPU wrapper keep its small buffers from call to call, which matters when it decodes one token.

A buffer is kept if its size is fixed and only C++ kernels see it, since they hold on to nothing. Each call that is
under way has a set of its own, so threads can share a graph.
"""

import ast
import math
import re

from quantpass.lowering import generated_code

_MOST_VALUES = 1 << 14  # in one buffer that is kept
_INPUT_CHECK = re.compile(r"(?m)^( +)assert_size_stride(_grouped)?\(\(?(arg|w)\d.*")


def with_kept_buffers(wrapper: str) -> str:
    """It also drops the checks of the inputs' sizes, which Dynamo's guards have made."""
    calls = list(re.finditer(r"(?ms)^( *)def call\(.*?\n\1    return .*?$", wrapper))
    if not calls:
        raise generated_code.unknown_code("the wrapper has no function called `call`")
    if len(calls) > 1 or "empty_strided_cpu" not in (text := calls[0][0]):
        return wrapper
    function = ast.parse(f"if 1:\n{text}" if calls[0][1] else f"\n{text}").body[0]
    body = (function.body[0] if isinstance(function, ast.If) else function).body  # type: ignore[attr-defined]
    if not (kept := _kept(body)):
        return wrapper.replace(text, _INPUT_CHECK.sub(r"\1pass", text))
    lines, indent = ["", "", *text.split("\n")], calls[0][1] + "    "
    for place, statement in enumerate(kept.values()):
        line, value = lines[statement.lineno], statement.value
        lines[statement.lineno] = f"{line[: value.col_offset]}scratch[{place}]{line[value.end_col_offset :]}"
    lines[2] += f"\n{indent}scratch = take_scratch()"
    lines[-1] = f"{indent}spare_scratch.append(scratch)\n{lines[-1]}"
    maker = ["spare_scratch = []", "def take_scratch():", "    try:", "        return spare_scratch.pop()"]
    maker += ["    except IndexError:", *(f"        {ast.unparse(statement)}" for statement in kept.values())]
    maker += [f"        return [{', '.join(kept)}]"]
    edited = _INPUT_CHECK.sub(r"\1pass", "\n".join(lines[2:]))
    return wrapper.replace(text, edited).replace(
        "\nasync_compile.wait(", "\n".join(["", *maker, "async_compile.wait("])
    )


def _kept(body: list[ast.stmt]) -> dict[str, ast.Assign]:
    """The statements that make each such buffer and its views, by the name that they give it."""
    made, roots, seen = dict[str, ast.Assign](), dict[str, str](), set[str]()
    for statement in body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Name("empty_strided_cpu"), [sizes, strides, _])) if (
                _are_fixed(sizes, strides) and math.prod(ast.literal_eval(sizes)) <= _MOST_VALUES
            ):
                made[name], roots[name] = statement, name
            case ast.Assign([ast.Name(name)], ast.Call(ast.Name("reinterpret_tensor"), [ast.Name(base), *view])) if (
                base in roots and _are_fixed(*view)
            ):
                made[name], roots[name] = statement, roots[base]
            case ast.Assign([ast.Name(name)], ast.Name(base)) if base in roots:
                made[name], roots[name] = statement, roots[base]
            case ast.Expr(ast.Call(ast.Name(kernel))) if kernel.startswith("cpp_fused"):
                pass
            case ast.Delete():
                pass
            case _:
                seen.update(node.id for node in ast.walk(statement) if isinstance(node, ast.Name))
    escaped = {roots[name] for name in roots if name in seen}
    return {name: statement for name, statement in made.items() if roots[name] not in escaped}


def _are_fixed(*expressions: ast.expr) -> bool:
    return not any(isinstance(node, ast.Name) for each in expressions for node in ast.walk(each))
