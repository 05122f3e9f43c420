"""Takes the pre-scales out of smoothed weights, for a format that has no place for them."""

import collections
import dataclasses
import inspect
import itertools
import warnings
from collections.abc import Collection, Iterable

from torch import Tensor, nn

from quantpass.checkpoints.contents import Checkpoint, distinct
from quantpass.choices import Choice
from quantpass.errors import CheckpointError
from quantpass.offloading.tensor import in_memory
from quantpass.plan import layer_of
from quantpass.statistics import InputStatistics
from quantpass.tensor import QuantizedTensor, from_float


def without_pre_scales(model: nn.Module, checkpoint: Checkpoint, layers: Collection[str]) -> Checkpoint:
    """Folds each pre-scale into the parameters that make the layer's input, where calibration showed that to be safe.

    Where there are none, the layer is quantized again without it.
    """
    calibration = checkpoint.recipe and checkpoint.recipe.calibration
    tensors, aliases = dict(checkpoint.tensors), collections.Counter(map(id, checkpoint.tensors.values()))
    groups: dict[InputStatistics, list[str]] = collections.defaultdict(list)
    for name, _, weight in distinct(checkpoint.tensors):
        if layer_of(name) in layers and isinstance(weight, QuantizedTensor) and weight.pre_scale is not None:
            if not calibration or (statistics := calibration.layers.get(layer_of(name))) is None:
                raise CheckpointError(
                    f"{layer_of(name)} is smoothed, and only its calibrated recipe tells where that can be folded. "
                    "Save the model straight after quantize_ with that recipe, or use format='quantpass'."
                )
            groups[statistics.input].append(name)

    readers = collections.Counter(layer.input for layer in calibration.layers.values() if layer) if calibration else {}
    folds, unfolded = [], []
    for shared, members in groups.items():
        has_home = shared.producers and all(aliases[id(checkpoint.tensors.get(name))] == 1 for name in shared.producers)
        is_whole = has_home and len(members) == readers[shared]  # A sibling left in float would be changed too.
        is_whole = is_whole and _is_enclosed(model, [*shared.producers, *members])
        folds += [(name, shared.pre_scale) for name in shared.producers] if is_whole else []
        unfolded += [] if is_whole else members
        for name in members:
            own = model.get_parameter(name)  # It is still float when a checkpoint is converted.
            tensors[name] = (
                _with(tensors[name], pre_scale=None) if is_whole else _unsmoothed(tensors[name], own, shared)
            )
    for name, pre_scale in folds:
        tensors[name] = _rows_scaled(tensors[name], pre_scale)
    if unfolded:
        warnings.warn(
            f"{len(unfolded)} layer(s), such as {layer_of(unfolded[0])}, have no norm or layer before them that can "
            "safely take their smoothing, and are quantized again without it. To round them only once, give them "
            "{'smooth': None} in the recipe's overrides.",
            stacklevel=4,
        )
    return dataclasses.replace(checkpoint, tensors=tensors)


def _is_enclosed(model: nn.Module, parameters: Iterable[str]) -> bool:
    """Whether no caller can get at the values that pass between these parameters' modules.

    Calibration shows that only for the calls that it saw. A folded norm gives scaled values to any other path.
    """
    levels = zip(*(name.split(".")[:-1] for name in parameters), strict=False)
    path = [names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels)]
    kind = type(model.get_submodule(".".join(path)))
    if kind.__module__.startswith(("transformers.", "diffusers.")):
        # Their options return what goes into and out of each block, and the last norm's output.
        return any(isinstance(model.get_submodule(".".join(path[:depth])), nn.ModuleList) for depth in range(len(path)))
    if kind.__module__.startswith("torch.nn."):
        return True
    methods = [name for name, _ in inspect.getmembers(kind, inspect.isfunction) if not hasattr(nn.Module, name)]
    options = [
        p
        for p in inspect.signature(kind.forward).parameters.values()
        if p.default is not p.empty or p.kind is p.VAR_KEYWORD
    ]
    return not options and all(name.startswith("_") for name in methods)


def _with(weight: Tensor, **parts: Tensor | None) -> Tensor:
    assert isinstance(weight, QuantizedTensor)
    return weight.with_parts(weight.parts._replace(**parts))


def _unsmoothed(weight: Tensor, own: Tensor, shared: InputStatistics) -> Tensor:
    assert isinstance(weight, QuantizedTensor)
    static = shared.unsmoothed_scale if weight.input_scale is not None else None
    values = own if type(own) is nn.Parameter else weight.float().dequantize()  # type: ignore[attr-defined]
    return from_float(values, Choice(weight.scheme), (None, static)).to(weight.dtype)


def _rows_scaled(tensor: Tensor, factors: Tensor | None) -> Tensor:
    assert factors is not None
    if not isinstance(tensor, QuantizedTensor):
        tensor = in_memory(tensor).detach()
        return (tensor * factors.to(tensor.device).view(-1, *[1] * (tensor.dim() - 1))).to(tensor.dtype)
    if tensor.scheme.weight_scale == "row":
        return _with(tensor, scales=tensor.scales * factors.to(tensor.device))
    values = tensor.float().dequantize() * factors.to(tensor.device)[:, None]
    return from_float(values, Choice(tensor.scheme), (None, tensor.input_scale)).to(tensor.dtype)
