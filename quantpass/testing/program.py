"""What `emit` returns, read out of the wrapper that Inductor wrote."""

import ast
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from quantpass.lowering import generated_code

if TYPE_CHECKING:
    from quantpass.testing.machine_code import MachineCode

_LIBRARIES = ("extern_kernels.", "torch.ops.", "aten.")
_NOT_LAUNCHES = ("torch.ops.inductor.", "torch.ops.profiler.", "aten.view.dtype")


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One launch.

    Attributes:
        name: The kernel's name in the wrapper, or the library function's.
        source: Its Triton or C++ source. It is empty for a library call.
    """

    name: str
    source: str = dataclasses.field(repr=False)

    @property
    def ptx(self) -> str:
        """The PTX of a Triton kernel, compiled when first asked for. It is empty for any other kind."""
        return self._machine_code.ptx if self._machine_code else ""

    @property
    def spill_bytes(self) -> int:
        """The bytes of registers that each thread spills. It is 0 for a kernel that is not Triton's."""
        return self._machine_code.spill_bytes if self._machine_code else 0

    @functools.cached_property
    def _machine_code(self) -> "MachineCode | None":
        if "@triton.jit" not in self.source:
            return None
        from quantpass.testing.machine_code import compile_kernel

        return compile_kernel(self.source)


class Program:
    """The generated code for one model and target. `emit` makes these.

    Attributes:
        source: The whole wrapper, with the source of its kernels.
        calls: The wrapper's launches, one a line, for FileCheck.
        kernels: One entry for each launch, in order.
        graphs: The graph as text after each pass, by the pass's name.
        choices: For a GPU, one line for each distinct op: its kernel, and the other candidates.
    """

    def __init__(self, source: str, graphs: Mapping[str, str], choices: Sequence[str], run: Callable[..., Any]) -> None:
        launches = list(read_launches(source))
        self.source = source
        self.calls = "".join(f"{line}\n" for line, _ in launches)
        self.kernels = [kernel for _, kernel in launches]
        self.graphs = dict(graphs)
        self.choices = list(choices)
        self._run = run

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the generated code on CPU tensors, and returns what the model returns."""
        return self._run(*args, **kwargs)


def read_launches(wrapper: str) -> Iterator[tuple[str, Kernel]]:
    """Each launch of a wrapper: its line, and its kernel."""
    sources, rest = generated_code.split_kernels(wrapper)
    unlaunched = set(sources)
    calls = [node for node in ast.walk(ast.parse(rest)) if isinstance(node, ast.Call)]
    for call in sorted(calls, key=lambda node: node.lineno):
        name = ast.unparse(call.func).removesuffix(".run")
        if name in sources or (name.startswith(_LIBRARIES) and not name.startswith(_NOT_LAUNCHES)):
            unlaunched.discard(name)
            yield ast.unparse(call), Kernel(name, sources.get(name, ""))
        elif name.startswith(("triton_", "cpp_fused")) and name.isidentifier():
            raise generated_code.unknown_code(f"{name} is launched, and its source was not found")
    if unlaunched and unlaunched == set(sources):
        raise generated_code.unknown_code(f"no launch of {min(unlaunched)} was found")
