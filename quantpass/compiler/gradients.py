"""Quantized graphs are for inference. They run in grad mode too, and fail loudly in backward."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.forward_ad import unpack_dual
from torch.utils import _pytree as pytree

from quantpass.core import compat
from quantpass.errors import GradientError

Compiled = Callable[..., Sequence[Any]]


class _NoBackward(torch.autograd.Function):
    """Ties results to the inputs. If they were only detached, a backward pass would lose gradients with no error."""

    @staticmethod
    def forward(ctx: Any, results: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise GradientError(
            "backward() reached a graph that quantpass compiled, and quantpass does not support training. "
            "Call the uncompiled model where you need gradients, or detach() the compiled model's output."
        )


def refuse_tangents(args: Sequence[Any]) -> None:
    if compat.has_tangents() and any(unpack_dual(arg).tangent is not None for arg in args if type(arg) is Tensor):
        raise GradientError(
            "Forward-mode AD reached a graph that quantpass compiled, which would drop the tangent. "
            "Call the uncompiled model where you need derivatives."
        )


def tied_to(outputs: Any, sources: Sequence[Tensor]) -> Any:
    """Ties the float tensors among some outputs to `sources`, so that a backward pass through them raises."""

    def tied(output: Tensor) -> Tensor:
        is_free = output.is_floating_point() and not output.requires_grad
        return _NoBackward.apply([output], *sources)[0] if is_free else output

    return pytree.tree_map_only(Tensor, tied, outputs) if sources else outputs


def detach_inputs(module: fx.GraphModule) -> Callable[[Compiled], Compiled]:
    """Cuts a Dynamo graph off from autograd. Returns a wrapper for the compiled graph, which makes backward raise."""
    placeholders = module.graph.find_nodes(op="placeholder")
    sources = [i for i, node in enumerate(placeholders) if _requires_grad(node)]
    tracked = [i for i, node in enumerate(module.graph.output_node().args[0]) if _requires_grad(node)]  # type: ignore[arg-type]
    activations = [i for i in sources if not placeholders[i].meta["example_value"].is_leaf]
    for position in sources:
        _detach(placeholders[position], after=placeholders[-1])
    module.recompile()

    def run(compiled: Compiled, *args: Any) -> Sequence[Any]:
        refuse_tangents(args)  # Dynamo 2.14 leaves such a call uncompiled, and 2.11 does not.
        if not sources or not torch.is_grad_enabled():
            return compiled(*args)
        versions = [args[i]._version for i in activations]
        outputs = list(compiled(*args))
        inputs = [args[i] for i in sources]
        if tracked:
            for i, result in zip(tracked, _NoBackward.apply([outputs[i] for i in tracked], *inputs), strict=True):
                outputs[i] = result
        for i, version in zip(activations, versions, strict=True):
            if args[i]._version != version:  # The graph wrote to it, so its recorded history is wrong.
                args[i].copy_(_NoBackward.apply([args[i]], *inputs)[0])
        return outputs

    return lambda compiled: functools.partial(run, compiled)


def _requires_grad(node: object) -> bool:
    return isinstance(node, fx.Node) and getattr(node.meta.get("example_value"), "requires_grad", False)


def _detach(placeholder: fx.Node, after: fx.Node) -> None:
    with placeholder.graph.inserting_after(after):
        cut = placeholder.graph.call_function(torch.detach, (placeholder,))
    cut.meta["example_value"] = placeholder.meta["example_value"].detach()
    placeholder.replace_all_uses_with(cut, lambda user: user is not cut)
