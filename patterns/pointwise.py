"""Pointwise work in a graph, read as a formula. Reshapes and float casts are looked through."""

from collections.abc import Container
from typing import Any, NamedTuple

from torch import fx

from quantpass.core import formulas
from quantpass.core.formats import FLOATS
from quantpass.patterns.nodes import aten, equal, is_call, is_float_cast, is_tensor, keeps_order, source, value

_NAMES = {op: name for name, op in formulas.STEPS.items()} | {aten.clamp_min: "maximum", aten.clamp_max: "minimum"}
_POWERS = (2, 3, 4)


class Pointwise(NamedTuple):
    formula: str
    inputs: list[fx.Node]
    inner: set[fx.Node]  # the nodes that the formula stands for


def read_pointwise(
    result: fx.Node, within: Container[fx.Node] | None = None, first: fx.Node | None = None
) -> Pointwise:
    """The longest formula that gives `result`, or the longest made of the nodes `within`. `first` becomes input 0."""
    inner, reached, waiting = set(), {result}, [result]
    while waiting:
        node = waiting.pop()
        if (within is None or node in within) and is_readable(node):
            inner.add(node)
            waiting += [operand for operand in _operands(node) if operand not in reached]
            reached.update(waiting)
    inputs = sorted(node for node in reached - inner if number_in(node) is None)
    inputs.sort(key=lambda node: node is not first)
    names, steps = {node: f"v{i}" for i, node in enumerate(inputs)}, list[str]()

    def step(name: str, *operands: str) -> str:
        steps.append(" ".join([name, *(sorted(operands) if name in ("add", "mul") else operands)]))
        return f"v{len(inputs) + len(steps) - 1}"

    for node in sorted(inner):
        if _changes_no_value(node):
            names[node] = names.get(source(node)) or repr(number_in(source(node)))
        elif _is_small_power(node):
            names[node] = base = names[source(node)]
            for _ in range(int(node.args[1]) - 1):  # type: ignore[arg-type]
                names[node] = step("mul", names[node], base)
        else:
            names[node] = step(_NAMES[_packet(node)], *(names.get(a) or repr(number_in(a)) for a in node.args))  # type: ignore[arg-type]
    return Pointwise("; ".join(steps), inputs, inner)


def match_epilogue(product: fx.Node) -> Pointwise | None:
    """The pointwise work that Inductor is likely to fuse into a GEMM, as far as a formula can say it."""
    chain, later, last = set[fx.Node](), {product}, None
    node = product.next
    while node.op != "output":
        if read := later.intersection(node.all_input_nodes):
            later.add(node)
            is_next = read <= chain | {product} and is_readable(node)
            takes_floats = is_next and all(value(other).dtype in FLOATS for other in set(_operands(node)) - read)
            if takes_floats and equal(value(node).numel(), value(product).numel()):
                chain.add(node)
                last = node if value(node).dtype in FLOATS and not keeps_order(node) else last
        node = node.next
    return None if last is None else read_pointwise(last, chain)


def is_readable(node: fx.Node) -> bool:
    if number_in(node) is not None or node.op != "call_function":
        return False
    if _changes_no_value(node):
        return True
    if node.kwargs or not (_packet(node) in _NAMES or _is_small_power(node)):
        return False
    operands = node.args
    if _packet(node) is aten.where and _NAMES.get(_packet(source(node))) in ("ge", "gt", "le", "lt"):
        operands = operands[1:]
    # A third operand is the `alpha` of an addition, or the condition of a `where` that compares nothing.
    return len(operands) < 3 and all(map(_is_float, operands))


def _is_float(operand: Any) -> bool:
    return value(operand).dtype in FLOATS if is_tensor(operand) else isinstance(operand, int | float)


def _operands(node: fx.Node) -> list[fx.Node]:
    return [source(node)] if _changes_no_value(node) else node.all_input_nodes


def _changes_no_value(node: fx.Node) -> bool:
    return keeps_order(node) or is_float_cast(node)


def _is_small_power(node: fx.Node) -> bool:
    return is_call(node, aten.pow.Tensor_Scalar) and node.args[1] in _POWERS and number_in(source(node)) is None


def _packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def number_in(operand: Any) -> float | None:
    """The value of a Python number, or of a tensor that is filled with one."""
    if is_call(operand, aten.full.default, aten.scalar_tensor.default) and value(operand).dtype in FLOATS:
        operand = operand.args[-1]
    return float(operand) if isinstance(operand, int | float) else None
