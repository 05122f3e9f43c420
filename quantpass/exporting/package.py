"""`export`: traces a model, quantizes the program, and builds it as an AOTInductor package."""

import contextlib
import json
import os
import platform
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from quantpass.choices import RECIPE, SKIPPED
from quantpass.compiler import names
from quantpass.core import compat, files
from quantpass.core.batches import Batch, as_batch
from quantpass.errors import ExportError, OptionError, QuantpassError
from quantpass.exporting.program import quantized, refuse_offloaded
from quantpass.model.members import as_module
from quantpass.recipe import Recipe, as_recipe, check_patterns, recipe_fields
from quantpass.sharding.fsdp import refuse_sharded
from quantpass.tensor import QuantizedTensor

_IS_X86 = platform.machine() in ("x86_64", "AMD64")
# For each CPU target: the compiler's -march, and Inductor's vector width. No vector unit is one bit wide.
CPU_TARGETS = {"native": ("native", None), "portable": ("x86-64" if _IS_X86 else "armv8-a", 1)}
CPU_TARGETS |= {"avx2": ("x86-64-v3", 256)} if _IS_X86 else {}


def export(
    model: nn.Module,
    args: Any,
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    recipe: Recipe | None = None,
    cpu_target: str = "native",
) -> Path:
    """Writes an AOTInductor package with quantized weights and our kernels, and returns its path.

    It runs through `torch._inductor.aoti_load_package` or libtorch, with no quantpass. The other
    arguments are those of `torch.export.export`. `cpu_target` is "native", for processors like this
    one, "avx2" or "portable". The model is not changed, and after an error nor is a file at `path`.

    Example:
        run = torch._inductor.aoti_load_package(export(model, (x,), "model.pt2"))
    """
    batch = as_batch(args)
    return write_package(
        model, Batch(batch.args, {**batch.kwargs, **(kwargs or {})}), Path(path), dynamic_shapes, recipe, cpu_target
    )


def write_package(
    model: nn.Module, batch: Batch, path: Path, shapes: Any, recipe: Recipe | None, cpu_target: str, inputs: Any = None
) -> Path:
    """`export`. `inputs` are the names to record for the input tensors, if not those that torch gives them."""
    root, batch = as_module(model, "export"), pytree.tree_map_only(Tensor, _dense, batch)
    if cpu_target not in CPU_TARGETS:
        raise OptionError(f"cpu_target={cpu_target!r} is unknown here. Use one of {', '.join(CPU_TARGETS)}.")
    refuse_sharded(root, "Save it, and export the loaded model from one process.")
    refuse_offloaded(dict(root.named_parameters()))
    check_patterns(as_recipe(recipe), names.model_names(root))
    with replacing(path) as staging, torch.inference_mode(False), torch.no_grad():
        # As in the backend, what quantize_ decided stands, unless a recipe is given.
        program = quantized(_traced(root, batch, shapes), as_recipe(recipe), () if recipe else _settled(root))
        own = next(filter(None, (getattr(module, RECIPE, None) for module in root.modules())), None)
        _compile(program, batch, as_recipe(recipe or own), cpu_target, staging, inputs)
    return path


def _dense(example: Tensor) -> Tensor:
    """A package expects its example's order of axes, but not the gaps of a slice."""
    return example if torch.empty_like(example, device="meta").stride() == example.stride() else example.contiguous()


def _is_our_package(path: Path) -> bool:
    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(
            b"quantpass.version" in archive.read(name) for name in archive.namelist() if name.endswith("metadata.json")
        )
    return False


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, whose file takes the place of `path` if the block succeeds."""
    if path.suffix != ".pt2" or path.is_dir():
        raise OptionError(f"{path} cannot be a package. Give a file name that ends in .pt2, as torch requires.")
    if path.exists() and path.stat().st_size and not _is_our_package(path):
        raise ExportError(
            f"quantpass did not write {path}, and exporting would destroy it. Choose another path, or delete it."
        )
    try:
        with files.replacing(path.parent) as staging:
            yield staging / path.name
    except OSError as error:
        raise ExportError(f"Cannot write to {path.parent} ({error.strerror}). Choose another folder.") from error


def _settled(model: nn.Module) -> set[str]:
    """The parameters that `quantize_` or `load` has stored or skipped."""
    return {
        f"{prefix}.{name}".removeprefix(".")
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False)
        if isinstance(weight, QuantizedTensor) or name in getattr(module, SKIPPED, ())
    }


def _traced(model: nn.Module, batch: Batch, dynamic_shapes: Any) -> ExportedProgram:
    try:
        return torch.export.export(model, batch.args, batch.kwargs, dynamic_shapes=dynamic_shapes)
    except QuantpassError:
        raise
    except Exception as error:
        raise ExportError(
            f"torch.export cannot trace this model. Its reason:\n\n{type(error).__name__}: {str(error).strip()}\n\n"
            "Things to try: use torch.export.Dim.AUTO for the dynamic sizes, with examples of 2 or more; replace "
            "branches on tensor values by torch.cond; return only tensors (use_cache=False); or export a part of "
            "the model. torch.export.draft_export lists every obstacle."
        ) from error


def _compile(program: ExportedProgram, batch: Batch, recipe: Recipe, cpu_target: str, path: Path, inputs: Any) -> None:
    from quantpass import lowering
    from quantpass.exporting.guards import guarding
    from quantpass.passes.check_indices import check_indices

    march, width = CPU_TARGETS[cpu_target]
    tensors = [leaf for leaf in pytree.tree_leaves((batch, program.state_dict)) if isinstance(leaf, Tensor)]
    card = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
    record = {
        "quantpass.version": _version(),
        "quantpass.recipe": json.dumps(recipe_fields(recipe)),
        "quantpass.calibration": recipe.calibration.digest if recipe.calibration else "",
        "quantpass.inputs": json.dumps(_inputs(program, inputs)),
        "quantpass.cpu_target": cpu_target,
        "quantpass.instruction_set": _instruction_set(cpu_target, card),
        "quantpass.kernels": json.dumps([node.kwargs["kernel"] for node in program.graph.nodes if _has_kernel(node)]),
    }
    options = {"aot_inductor.metadata": record, "cpp.dynamic_threads": True, "cpp.simdlen": width}
    try:
        with compat.building_for(march), lowering.working_on(tensors), guarding():
            settings = lowering.inductor_settings(tensors, options, check_indices)
            torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs=settings)
    except Exception as error:
        raise ExportError(
            f"AOTInductor cannot build this model. Its reason:\n\n{type(error).__name__}: {str(error).strip()}\n\n"
            "Check the free disk space and the C++ compiler, and whether the float model builds with "
            "torch._inductor.aoti_compile_and_package."
        ) from error


def _inputs(program: ExportedProgram, given: Sequence[str] | None) -> dict[str, str]:
    """The type of each input tensor, by its name, in order."""
    nodes = [
        node for node in program.graph.find_nodes(op="placeholder") if node.name in program.graph_signature.user_inputs
    ]
    types = {node.name: tensor.dtype for node in nodes if isinstance(tensor := node.meta["val"], Tensor)}
    return {name: str(dtype).removeprefix("torch.") for name, dtype in zip(given or types, types.values(), strict=True)}


def _has_kernel(node: fx.Node) -> bool:
    """Whether it is an op of ours, with the kernel that a GPU chose for it."""
    return getattr(node.target, "namespace", None) == "quantpass" and "kernel" in node.kwargs


def _instruction_set(cpu_target: str, card: torch.device | None) -> str:
    """What a machine must have to run the package."""
    if card is not None:
        return "sm_{}{}".format(*torch.cuda.get_device_capability(card))
    if cpu_target != "native":
        return CPU_TARGETS[cpu_target][0]
    from quantpass.exporting.guards import native_extensions

    return " ".join(["native", platform.machine(), *native_extensions()])


def _version() -> str:
    try:
        return metadata.version("quantpass")
    except metadata.PackageNotFoundError:  # It runs from a checkout.
        return "unknown"
