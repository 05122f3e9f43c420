"""Brings an ExportedProgram to the ATen ops that the patterns know."""

import copy

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind

from quantpass.core import compat
from quantpass.errors import ExportError


def to_aten(exported: ExportedProgram) -> ExportedProgram:
    """A new program, which is functional, and in which a stored weight is its parts."""
    from quantpass.compiler.decompositions import export_decompositions

    try:
        program = _with_buffers_for_constants(exported).run_decompositions(export_decompositions())
    except (NotImplementedError, AssertionError, RuntimeError) as error:
        raise ExportError(
            f"torch cannot bring this model to ATen ops. Its reason:\n\n{type(error).__name__}: {error}\n\nSkip the "
            "layers inside torch.cond in the recipe, and register each tensor that the model writes to as a buffer."
        ) from error
    # Export asserts the type of each value that is cast. Only an input's can differ, and the rest would stop fusions.
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
        if node.all_input_nodes[0].op != "placeholder":
            program.graph.erase_node(node)
    program.graph_module.recompile()
    return program


def _with_buffers_for_constants(exported: ExportedProgram) -> ExportedProgram:
    """A buffer that the model reaches through a plain object, such as a cache, is exported again as a constant.

    torch cannot trace writes to the two, so the buffer takes the constant's place.
    """
    module = fx.GraphModule(exported.graph_module, copy.deepcopy(exported.graph))
    module.meta.update(exported.graph_module.meta)
    held, buffers, kept = {**exported.state_dict, **exported.constants}, dict[object, fx.Node](), []
    for node, spec in zip(module.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs, strict=True):
        tensor = held.get(spec.target or "")
        key = (
            type(tensor) is Tensor
            and tensor.numel()
            and (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        )
        if key and spec.kind == InputKind.BUFFER:
            buffers.setdefault(key, node)
        if spec.kind == InputKind.CONSTANT_TENSOR and key in buffers and module.graph.output_node() not in node.users:
            node.replace_all_uses_with(buffers[key])
            module.graph.erase_node(node)
        else:
            kept.append(spec)
    dropped = {spec.target for spec in exported.graph_signature.input_specs} - {spec.target for spec in kept}
    if not dropped:
        return exported
    module.recompile()
    constants = {name: tensor for name, tensor in exported.constants.items() if name not in dropped}
    signature = ExportGraphSignature(kept, exported.graph_signature.output_specs)
    return compat.changed_program(exported, module=module, signature=signature, constants=constants)
