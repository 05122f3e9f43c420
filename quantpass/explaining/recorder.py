"""Runs traced graphs in float for `explain`, and tallies the work and the error of each layer."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from quantpass.choices import Choice
from quantpass.compiler import names
from quantpass.compiler.pipeline import run_passes
from quantpass.core import numerics
from quantpass.core.formats import FLOATS
from quantpass.core.geometry import Geometry
from quantpass.core.layouts import MATRICES, WeightLayout
from quantpass.core.report import Layer
from quantpass.graph.unit import Decision, Unit
from quantpass.offloading.tensor import offload_record
from quantpass.patterns.experts import Experts
from quantpass.patterns.linear import Linear, Operands, operands_of
from quantpass.patterns.nodes import CAST, aten
from quantpass.plan import layer_of
from quantpass.runtime import layers, ops
from quantpass.tensor import QuantizedTensor, from_float

_OUTSIDE = "it runs outside the compiled graphs"
_PAST_LIMIT = "its code is compiled more often than torch._dynamo.config.recompile_limit allows"
_CONTROL_FLOW = "it is inside torch.cond or another higher-order op"
# The attribute that marks a view or a cast of a weight with the name of its layer.
_OWNER = "_quantpass_layer"
_CASTS = (aten._to_copy.default, CAST)
# torch's own ops that multiply by a whole weight in a way that the patterns do not know.
_OPAQUE = ("aten::mkldnn_rnn_layer", "aten::_cudnn_rnn", "aten::_trilinear", "aten::addbmm")
_BRANCHES = ("cond", "while_loop", "invoke_subgraph", "scan", "map_impl")


@dataclasses.dataclass
class _Tally:
    multiply_adds: int = 0
    signal: float = 0.0
    noise: float = 0.0
    kernels: set[str] = dataclasses.field(default_factory=set)


class Recorder(TorchDispatchMode):
    """Counts each layer's work and error. As a dispatch mode, it also sees the matmuls that never reach the passes."""

    supports_higher_order_operators = True

    def __init__(self, model: Callable[..., Any], names_kernels: bool) -> None:
        super().__init__()
        self.names_kernels, self.notes = names_kernels, list[str]()
        parameters = model.named_parameters() if isinstance(model, nn.Module) else ()
        self.parameters = {id(p): layer_of(name) for name, p in parameters if p.dim() >= 2}
        self.tallies: dict[tuple[str, tuple[int, ...], str | None, str | None], _Tally] = {}
        self.layouts: dict[int, WeightLayout] = {}
        self.unseen_because = _OUTSIDE

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(op, torch._ops.OpOverload) and op._can_decompose():  # under inference_mode
            with self:
                return op.decompose(*args, **kwargs or {})
        result = op(*args, **kwargs or {})
        if (positions := operands_of(op)) is None:
            self.follow(op, args, result)
            return result
        for weight_first, weight in enumerate((args[positions.right], args[positions.left])):
            if (name := self._owner(weight)) is not None:
                # A stored weight reaches the kernels from uncompiled code too.
                layout = weight.whole_layout() if isinstance(weight, QuantizedTensor) else None
                layout = layout or MATRICES[not weight_first]
                layer = weight.as_layer(layout) if isinstance(weight, QuantizedTensor) else None
                choice = (
                    Choice(weight.scheme, layout, layer=name)
                    if layer
                    else Choice(None, layer=name, reason=self.unseen_because)
                )
                self.count(choice, op, args, result, bool(weight_first), layer)
                break
        return result

    def follow(self, op: Any, args: Sequence[Any], result: Any) -> None:
        """Tracks weights through views and casts, and counts the ops that keep a matmul inside them."""
        if not isinstance(op, torch._ops.OpOverload) or op.namespace == "quantpass":
            return
        tensors = [leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, Tensor)]
        weights = [(name, tensor) for tensor in tensors if (name := self._owner(tensor)) is not None]
        if weights and (op.is_view or op in _CASTS):
            for view in pytree.tree_leaves(result):
                if view is not args[0]:
                    setattr(view, _OWNER, weights[0][0])
        elif op.name() in _OPAQUE or op.namespace not in ("aten", "prims", "inductor"):
            inputs = [tensor for tensor in tensors if tensor.dim() and self._owner(tensor) is None]
            rows = math.prod(inputs[0].shape[:-1]) if inputs else 0
            for name, weight in weights:
                # An estimate: each row meets the weight once, or one matrix of a stack of experts.
                size = weight.numel() if op.name() in _OPAQUE else math.prod(weight.shape[-2:])
                key = (name, tuple(weight.shape), None, f"it is inside {op.name()}")
                self.tallies.setdefault(key, _Tally()).multiply_adds += rows * size

    def _owner(self, tensor: Tensor) -> str | None:
        return getattr(tensor, _OWNER, None) or self.parameters.get(id(tensor))

    def interpret(self, unit: Unit, fakes: list[Any], past_limit: bool) -> Callable[[list[Any]], Any]:
        """Takes the place of the other passes and Inductor: the result runs the float graph node by node."""
        on_gpu = any(isinstance(fake, Tensor) and fake.is_cuda for fake in fakes)
        kernels = self._kernels(unit.copy()) if on_gpu and self.names_kernels and not past_limit else {}
        for index, (linear, choice) in enumerate(unit.decisions):
            if past_limit and choice.scheme is not None and linear.stored is None:
                unit.decisions[index] = Decision(linear, choice.in_float(_PAST_LIMIT))

        def run(args: list[Any]) -> Any:
            with _disable_current_modes():
                return _Interpreter(unit, self, args, kernels).run(*args)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    def _kernels(self, unit: Unit) -> dict[int, str]:
        """The kernel that the card chooses, by the position of each decision. A later compilation reuses the trials."""
        run_passes(unit)
        self.notes += [note for choice in unit.kernels.values() for note in choice.notes]
        return {at: choice.kernel for node, choice in unit.kernels.items() for at in node.meta.get("decisions", ())}

    def count(
        self,
        choice: Choice,
        op: Any,
        args: Sequence[Any],
        result: Tensor,
        weight_first: bool,
        stored: numerics.QuantizedWeight | None = None,
        experts: Experts | None = None,
        kernel: str | None = None,
    ) -> None:
        positions, scheme = operands_of(op), choice.scheme
        assert positions is not None
        x, weight = _as_linear(op, args, positions, weight_first)
        pre_scale, is_head = (
            (stored.pre_scale, stored.mean is not None) if stored else (choice.vectors[0], choice.centred)
        )
        smoothed = pre_scale is not None and not is_head
        label = scheme and str(scheme) + ", smoothed" * smoothed
        shape = (experts.shape[0], *weight.shape[-2:]) if experts else tuple(weight.shape)
        tally = self.tallies.setdefault((choice.layer, shape, label, choice.reason), _Tally())
        tally.kernels |= {kernel} if kernel else set()
        if op is aten.convolution.default:
            transposed = args[6]
            tally.multiply_adds += (x if transposed else result).numel() * math.prod(weight.shape[1:])
        else:
            tally.multiply_adds += result.numel() * weight.shape[-1]
        if scheme is not None and x.numel():
            with torch.autocast(x.device.type, enabled=False):
                compare = _convolved if op is aten.convolution.default else _multiplied
                exact, rounded = compare(x.float(), weight.float(), choice, stored, args[3:])
                tally.signal += exact.double().square().sum().item()
                tally.noise += (rounded - exact).double().square().sum().item()

    def layers(self) -> tuple[Layer, ...]:
        return tuple(
            Layer(
                name,
                shape,
                tally.multiply_adds,
                scheme,
                reason,
                _error(tally) if scheme else None,
                ", ".join(sorted(tally.kernels)) or None,
            )
            for (name, shape, scheme, reason), tally in self.tallies.items()
        )


class _Interpreter(fx.Interpreter):
    def __init__(self, unit: Unit, recorder: Recorder, args: list[Any], kernels: dict[int, str]) -> None:
        super().__init__(unit.module)
        self.extra_traceback = False
        self.unit, self.recorder = unit, recorder
        self.inputs = dict(zip(unit.graph.find_nodes(op="placeholder"), args, strict=True))
        self.stored: dict[fx.Node | None, numerics.QuantizedWeight] = {}
        self.decisions = {decision.linear.node: decision for decision in unit.decisions}
        self.kernels = {unit.decisions[at].linear.node: kernel for at, kernel in kernels.items()}

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        if isinstance(result, fx.GraphModule) and all(str(user.target) in _BRANCHES for user in node.users):
            return self._watched(result)
        if node.op == "call_function" and operands_of(node.target) is None:
            self.recorder.follow(node.target, self.fetch_args_kwargs_from_env(node)[0], result)
        if node.target is ops.DEQUANTIZE:
            self.stored[node] = numerics.QuantizedWeight(*self.fetch_args_kwargs_from_env(node)[0][:6])
        if (decision := self.decisions.get(node)) is not None:
            self._count(*decision, self.fetch_args_kwargs_from_env(node)[0], result)
        return result

    def _count(self, linear: Linear, choice: Choice, args: Any, result: Tensor) -> None:
        weight = self.inputs[linear.root]
        if layout := linear.layout_in(weight):
            self.recorder.layouts.setdefault(id(weight), layout)
        # One graph can serve many layers, so the name and the statistics come from this call's weight.
        origin = dataclasses.replace(self.unit.origins[linear.root], names=names.full_names(weight))
        choice = choice._replace(
            layer=origin.layer(linear.node), layout=linear.weight.layout if linear.weight else WeightLayout.PLAIN
        )
        if choice.statistics and (choice := choice.with_statistics(self.unit.recipe)).statistics:
            choice.statistics.check(choice.layer, record.read() if (record := offload_record(weight)) else weight)
        experts = linear.weight if isinstance(linear.weight, Experts) else None
        details = self.stored.get(linear.stored), experts, self.kernels.get(linear.node)
        self.recorder.count(choice, linear.node.target, args, result, linear.weight_first, *details)

    def _watched(self, subgraph: fx.GraphModule) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            self.recorder.unseen_because = _CONTROL_FLOW
            try:
                with self.recorder:
                    return subgraph(*args)
            finally:
                self.recorder.unseen_because = _OUTSIDE

        return run


def _as_linear(op: Any, args: Sequence[Any], positions: Operands, weight_first: bool) -> tuple[Tensor, Tensor]:
    """The input as [..., K], and the weight as [..., N, K]."""
    left, right = args[positions.left], args[positions.right]
    if op is aten.convolution.default:
        return left, right
    x, weight = (right.mT, left) if weight_first else (left, right.mT)
    shared = weight.dim() == 3 and len(weight) > 0 and (len(weight) == 1 or weight.stride(0) == 0)
    return x, weight[0] if shared else weight


def _multiplied(x: Tensor, weight: Tensor, choice: Choice, stored: Any, settings: Any) -> tuple[Tensor, Tensor]:
    """The layer's output in float, and by the plain PyTorch definition. `weight` is [N, K], or a stack of those."""
    rows, vectors = x.flatten(0, -2), (stored.pre_scale, stored.input_scale) if stored else choice.vectors
    if weight.dim() == 3:  # The first expert's error stands for all.
        weight, stored = weight[0], None
    is_part = choice.rounded is not None and len(choice.rounded.scales) != len(weight)
    choice = choice._replace(layout=WeightLayout.PLAIN, statistics=None if is_part else choice.statistics)
    parts = stored or from_float(weight, choice, vectors).parts
    return rows @ weight.t(), _definition(choice)(rows, parts, None, None)


def _convolved(x: Tensor, weight: Tensor, choice: Choice, stored: Any, settings: Any) -> tuple[Tensor, Tensor]:
    """The same for a convolution. Its definition is slow, so the first image stands for all."""
    parts, geometry = (
        stored or from_float(weight, choice, choice.vectors).parts,
        Geometry.of(weight.shape[2:], *settings[:3]),
    )
    y = layers.convolution(
        x[:1].movedim(1, -1), parts, None, geometry, settings[-1], choice.layout, _definition(choice)
    )
    return aten.convolution.default(x[:1], weight, None, *settings), y.movedim(-1, 1)


def _definition(choice: Choice) -> layers.Multiply:
    assert choice.scheme is not None
    return functools.partial(layers.linear, scheme=choice.scheme, rows=choice.scheme.rows(FLOATS[torch.float32]))


def _error(tally: _Tally) -> float:
    return 0.0 if tally.noise == 0 else math.sqrt(tally.noise / tally.signal) if tally.signal else math.inf
