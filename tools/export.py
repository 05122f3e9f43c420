"""`quantpass export`: writes a package, once it has given the float model's answers in a new process."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from quantpass import Recipe, quantize_
from quantpass.core.batches import Batch, first_output
from quantpass.errors import ExportError
from quantpass.exporting.package import replacing, write_package
from quantpass.model.members import sharing_copy
from quantpass.tools.evaluate import sqnr, unpadded
from quantpass.tools.workload import Workload, is_stored

# Arguments: the package, a file of inputs, and a file for the outputs.
_RUN = """
import sys
sys.modules["quantpass"] = None
import torch
run = torch._inductor.aoti_load_package(sys.argv[1])
torch.save([run(*inputs) for inputs in torch.load(sys.argv[2])], sys.argv[3])
"""


class Flat(nn.Module):
    """Takes a batch's tensors by position, and returns one tensor. Loading it needs no other library's types."""

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        super().__init__()
        self.model = model
        leaves, self.tree = pytree.tree_flatten((batch.args, batch.kwargs))
        self.constants = {index: leaf for index, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}

    def forward(self, *tensors: Tensor) -> Tensor:
        remaining = iter(tensors)
        leaves = [self.constants[i] if i in self.constants else next(remaining) for i in range(self.tree.num_leaves)]
        return first_output(self.model, Batch(*pytree.tree_unflatten(leaves, self.tree)))


@torch.no_grad()
def export_checked(
    workload: Workload, reference: nn.Module, recipe: Recipe, out: Path, cpu_target: str, dynamic: bool, min_sqnr: float
) -> dict[str, Any]:
    batch = workload.batches[0]
    inputs = _tensors(batch)
    cases, shapes = [batch], None
    if dynamic:  # The batch, and for text the length. The example needs two or more of each.
        axes = range(2 if "input_ids" in batch.kwargs else 1)
        cases.append(pytree.tree_map_only(Tensor, lambda t: t[:1, :-1] if len(axes) == 2 else t[:1], batch))
        inputs = tuple(torch.cat([tensor, tensor]) if len(tensor) == 1 else tensor for tensor in inputs)
        shapes = (tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for _ in inputs),)
    if workload.padded is not None:  # Its last row is the padded one.
        rows = torch.arange(-len(_tensors(batch)[0]), 0) % 2
        cases.append(pytree.tree_map_only(Tensor, lambda tensor: tensor[rows], workload.padded))
    paths = [path for path, leaf in pytree.tree_leaves_with_path(tuple(batch)) if isinstance(leaf, Tensor)]
    names = [".".join(str(getattr(key, "key", getattr(key, "idx", key))) for key in path[1:]) for path in paths]
    with replacing(out) as staging:
        print("Exporting and compiling", file=sys.stderr)
        flat = _stored_and_flat(workload.model, batch, recipe)
        write_package(flat, Batch(inputs, {}), staging, shapes, None, cpu_target, names)
        print("Checking the package in a new process", file=sys.stderr)
        results = run_in_new_process(staging, list(map(_tensors, cases)))
        lowest = min(
            sqnr(unpadded(first_output(reference, case), case), unpadded(got, case))
            for case, got in zip(cases, results, strict=True)
        )
        if not lowest >= min_sqnr:
            raise ExportError(
                f"The package is at {lowest:.1f} dB from the float model, below --min-sqnr {min_sqnr:g}, and was not "
                "written. Make a recipe with quantpass tune, or lower --min-sqnr."
            )
    size = sum(weight.numel() * 4 for weight in reference.parameters())
    return {
        "package": str(out),
        "inputs": {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in zip(names, inputs, strict=True)},
        "bytes": out.stat().st_size,
        "fp32_bytes": size,
        "sqnr_db": lowest,
        "cpu_target": cpu_target,
    }


def _tensors(batch: Batch) -> tuple[Tensor, ...]:
    return tuple(leaf for leaf in pytree.tree_leaves(batch) if isinstance(leaf, Tensor))


def _stored_and_flat(model: nn.Module, batch: Batch, recipe: Recipe) -> Flat:
    """The recipe speaks of the model's own names, so its weights are stored before it is wrapped."""
    return Flat(model if is_stored(model) else quantize_(sharing_copy(model), recipe, batch), batch)


def run_in_new_process(package: Path, cases: list[tuple[Tensor, ...]]) -> list[Tensor]:
    """The package's outputs, from a process that cannot import quantpass."""
    with tempfile.TemporaryDirectory() as folder:
        given, got = Path(folder, "inputs.pt"), Path(folder, "outputs.pt")
        torch.save(cases, given)
        command = [sys.executable, "-c", _RUN, *map(str, (package.absolute(), given, got))]
        if (result := subprocess.run(command, capture_output=True, text=True, cwd=folder)).returncode:
            raise ExportError(
                f"The package failed in a new process, with status {result.returncode}, and was not written. "
                f"Try --static. The process said:\n{result.stderr[-2000:]}"
            )
        return torch.load(got)
