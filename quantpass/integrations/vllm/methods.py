"""What vLLM calls to make a layer's weights and to run it. Both are ordinary torch ops on a `QuantizedTensor`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearMethodBase

import quantpass.integrations.transformers  # noqa: F401 (it sends grouped_mm_fallback to our kernels)
from quantpass.errors import ModelError
from quantpass.integrations.slots import Filling, Slot

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
}


def _add_slot(layer: nn.Module, name: str, shape: tuple[int, ...], dtype: torch.dtype, **attributes: Any) -> None:
    slot = nn.Parameter(Slot(Filling(shape, dtype, torch.get_default_device())), requires_grad=False)
    vars(slot).update(attributes)
    layer.register_parameter(name, slot)


class LayerMethod(LinearMethodBase):
    """For linear layers, heads and embeddings. A merged layer whose parts differ has `weights` in place of `weight`."""

    requires_device_loading = False

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        shape = sum(output_partition_sizes), input_size_per_partition
        _add_slot(layer, "weight", shape, params_dtype, input_dim=1, output_dim=0, **attributes)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if layer.weight is not None:
            return F.linear(x, layer.weight, bias)
        y = torch.cat([F.linear(x, weight) for weight in layer.weights], -1)
        return y if bias is None else y + bias

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        return F.embedding(ids, layer.weight)


class ExpertsMethod(FusedMoEMethodBase):
    requires_device_loading = False

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        weight_loader: Any,
        **others: Any,
    ) -> None:
        self.activation = _ACTIVATIONS.get(layer.activation.value.removesuffix("_no_mul"))
        lacking = {
            "biases": self.moe.has_bias,
            f"the activation {layer.activation.value}": self.activation is None,
            "clamped activations": layer.swiglu_limit,
        }
        for feature in filter(lacking.get, lacking):
            raise ModelError(f"quantpass cannot run experts with {feature} in vLLM. Use quantpass serve.")
        width, factors = intermediate_size_per_partition, 1 + self.moe.is_act_and_mul
        shapes = {"w13_weight": (factors * width, hidden_size), "w2_weight": (hidden_size, width)}
        for name, shape in shapes.items():
            _add_slot(layer, name, (num_experts, *shape), params_dtype, weight_loader=weight_loader)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any) -> Tensor:
        # On a GPU vLLM hides experts from its compiler, and uncompiled ones would wait for the card to name them.
        run = _routed if x.is_cpu or torch.compiler.is_compiling() else _compiled_routed
        stacks = layer.w13_weight, layer.w2_weight
        return run(x, topk_ids, topk_weights, *stacks, self.activation, layer.apply_router_weight_on_input)


def _routed(
    x: Tensor, ids: Tensor, shares: Tensor, up: Tensor, down: Tensor, activation: Any, weighs_inputs: bool
) -> Tensor:
    """Each row of x goes to the experts in its row of `ids`, and their results are added in those `shares`."""
    experts, order = ids.flatten().sort(stable=True)
    ends = (experts <= torch.arange(up.shape[0], device=x.device)[:, None]).sum(1, dtype=torch.int32)
    rows, shares = x[order // ids.shape[1]], shares.flatten()[order, None]
    hidden = torch.ops.transformers.grouped_mm_fallback(
        rows * shares.to(x.dtype) if weighs_inputs else rows, up.mT, ends
    )
    width = down.shape[2]
    hidden = activation(hidden) if up.shape[1] == width else activation(hidden[:, :width]) * hidden[:, width:]
    y = torch.ops.transformers.grouped_mm_fallback(hidden, down.mT, ends)
    y = torch.empty_like(y, dtype=torch.float32).index_copy_(
        0, order, y.float() if weighs_inputs else y * shares.float()
    )
    return y.unflatten(0, ids.shape).sum(1).to(x.dtype)


_compiled_routed = torch.compile(_routed, fullgraph=True)
