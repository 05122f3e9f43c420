"""`quantpass kernels`: the launch sequence for a target, or the code behind it."""

from typing import Any

from quantpass import Recipe
from quantpass.errors import OptionError
from quantpass.tools.workload import Workload


def check_view(show: str, target: str) -> None:
    from quantpass.compiler.pipeline import PASSES

    views = ["calls", "source", "ptx", *(apply.__name__ for apply in PASSES)]
    if show not in views:
        raise OptionError(f"--show {show} is unknown. Use one of {', '.join(views)}.")
    if show == "ptx" and target == "cpu":
        raise OptionError("CPU kernels have no PTX. Use --show source, or a GPU target such as --target sm_90.")


def kernels(workload: Workload, recipe: Recipe, target: str, show: str) -> dict[str, Any]:
    from quantpass.testing import emit

    args, kwargs = workload.batches[0]
    program = emit(workload.model, args, kwargs=kwargs, target=target, recipe=recipe)
    if show == "ptx":
        distinct = {kernel.name: kernel for kernel in program.kernels if kernel.source}
        text = "\n".join(f"// {name}: {k.spill_bytes} bytes spilled\n{k.ptx}" for name, k in distinct.items())
    else:
        text = {"calls": program.calls, "source": program.source, **program.graphs}[show]
    launches = [kernel.name for kernel in program.kernels]
    return {"target": target, "launches": launches, "choices": program.choices, show: text}
