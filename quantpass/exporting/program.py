"""`quantize_program`: runs the backend's passes on an ExportedProgram."""

import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind, InputSpec, TensorArgument

from quantpass.compiler import names
from quantpass.compiler.weight_program import WeightProgram
from quantpass.core import compat
from quantpass.errors import ExportError
from quantpass.exporting.storing import with_stored_weights
from quantpass.exporting.tracing import to_aten
from quantpass.graph.origins import Origin
from quantpass.graph.unit import Unit
from quantpass.offloading.tensor import offload_record
from quantpass.recipe import Recipe, as_recipe, check_patterns
from quantpass.tensor import QuantizedTensor

# What export appends to a tensor subclass's name, for each of its parts.
_PART = re.compile(r"(?:^|\.)parametrizations\.(\w+)\.original\d+$")


def quantize_program(exported: ExportedProgram, recipe: Recipe | None = None) -> ExportedProgram:
    """A new program with quantized weights and our ops. Compile it in this process, where Inductor has our kernels.

    If the program has stored weights and no recipe is given, its other weights stay in float.

    Example:
        program = quantize_program(torch.export.export(model, (x,)))
        torch._inductor.aoti_compile_and_package(program, package_path="model.pt2")
    """
    if not isinstance(exported, ExportedProgram):
        raise ExportError(f"quantize_program() got a {type(exported).__name__}. Pass what torch.export.export returns.")
    refuse_offloaded(exported.state_dict)
    if recipe is not None:
        check_patterns(as_recipe(recipe), names.model_names(exported.module()))
    is_stored = any(isinstance(weight, QuantizedTensor) for weight in exported.state_dict.values())
    return quantized(exported, as_recipe(recipe), exported.state_dict if is_stored and recipe is None else ())


def refuse_offloaded(weights: Mapping[str, Tensor]) -> None:
    for name in (name for name, weight in weights.items() if offload_record(weight)):
        raise ExportError(
            f"{name} is offloaded, and a package keeps all its weights on one device. Export the model before "
            "offload(), or load it without a budget."
        )


def quantized(exported: ExportedProgram, recipe: Recipe, settled: Collection[str]) -> ExportedProgram:
    """Stores the weights that are not `settled`, runs the passes, and keeps only the tensors that are still read."""
    from quantpass.compiler.pipeline import run_passes

    if recipe.kv_cache:
        raise ExportError("An int8 key-value cache cannot be exported. Drop kv_cache from the recipe.")
    program = to_aten(with_stored_weights(exported, recipe, settled))
    inputs = dict(zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True))
    tensors = {**program.state_dict, **program.constants}
    values = {node: tensors[spec.target] for node, spec in inputs.items() if spec.kind == InputKind.PARAMETER}
    _merge_equal_parts({node: tensor for node, tensor in values.items() if _PART.search(inputs[node].target or "")})
    origins = {node: Origin("parameter", _PART.sub(r".\1", inputs[node].target or "")) for node in values}
    written = {spec.target for spec in program.graph_signature.output_specs}
    for node, spec in inputs.items():  # A batch norm's statistics can be folded.
        if spec.kind == InputKind.BUFFER and spec.target not in written:
            values[node], origins[node] = tensors[spec.target], Origin("buffer", spec.target or "")
    # Every weight that is to be quantized is stored by now, so the passes skip all float ones.
    unit = Unit(program.graph_module, Recipe(skip="*"), origins, exported_by=recipe)
    with torch.no_grad():
        with torch._guards.detect_fake_mode([node.meta.get("val") for node in inputs]):  # type: ignore[union-attr]
            run_passes(unit)
        for view in unit.calls(torch.ops.aten.view.default):
            view.target = torch.ops.aten.reshape.default  # Attention's strides follow those of merged layers.
        made = WeightProgram(unit.weight_steps, lambda args: args[len(inputs) :])([values.get(node) for node in inputs])
    return _reassembled(program, inputs, made)


def _merge_equal_parts(parts: Mapping[fx.Node, Tensor]) -> None:
    """A tied weight is stored once, and layers that scale their input alike quantize it once."""
    first: dict[Any, fx.Node] = {}
    for node, part in parts.items():
        content = part.data_ptr() if part.dim() > 1 else part.detach().cpu().double().numpy().tobytes()
        key = part.device, part.dtype, part.shape, part.stride(), content
        node.replace_all_uses_with(first.setdefault(key, node))


def _reassembled(program: ExportedProgram, inputs: dict[fx.Node, InputSpec], made: list[Tensor]) -> ExportedProgram:
    graph, state = program.graph, dict(program.state_dict)
    placeholders = graph.find_nodes(op="placeholder")
    for node, tensor in zip(placeholders[len(inputs) :], made, strict=True):
        placeholders[0].prepend(node)  # Parameters come first.
        inputs[node] = InputSpec(InputKind.PARAMETER, TensorArgument(node.name), f"quantpass_{node.name}")
        state[f"quantpass_{node.name}"] = nn.Parameter(tensor, requires_grad=False)
    written = {spec.target for spec in program.graph_signature.output_specs}
    for node, spec in inputs.items():
        if spec.kind == InputKind.PARAMETER and not node.users and spec.target not in written:
            graph.erase_node(node)
            state.pop(spec.target or "")
    program.graph_module.recompile()
    specs = [inputs[node] for node in graph.find_nodes(op="placeholder")]
    signature = ExportGraphSignature(specs, list(_renamed_outputs(program)))
    assert not any(isinstance(tensor, QuantizedTensor) for tensor in state.values())
    return compat.changed_program(program, signature=signature, state=state)


def _renamed_outputs(program: ExportedProgram) -> Iterator[Any]:
    for spec, result in zip(program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True):  # type: ignore[arg-type]
        yield (
            dataclasses.replace(spec, arg=dataclasses.replace(spec.arg, name=result.name))
            if isinstance(result, fx.Node)
            else spec
        )
