"""What a recipe makes of each of a model's matrices, before any is changed."""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantpass import names, numerics
from quantpass.batches import as_batch
from quantpass.errors import RecipeError
from quantpass.explanation import layer_orientations
from quantpass.patterns.nodes import FLOATS
from quantpass.recipe import Recipe, Scheme, check_patterns, scheme_for, statistics_for
from quantpass.statistics import LayerStatistics
from quantpass.tensor import Contents, QuantizedTensor, from_float


class Choice(NamedTuple):
    scheme: Scheme | None  # None when the recipe skips the weight
    transposed: bool
    statistics: LayerStatistics | None = None

    def apply(self, name: str, weight: Tensor) -> QuantizedTensor:
        assert self.scheme is not None
        if self.statistics is None:
            return from_float(weight, self.scheme, self.transposed)
        self.statistics.check(names.layer_of(name), weight)
        shared = self.statistics.input
        static = shared.input_scale if self.scheme.activations == "static" else None
        return from_float(weight, self.scheme, self.transposed, shared.pre_scale, static)

    def defer(self, name: str, like: Tensor) -> QuantizedTensor:
        """A weight on the meta device, which applies this choice to the values that it is given later."""
        assert self.scheme is not None
        n, k = layer_shape(like, self.transposed)
        is_head, shared = numerics.is_head(n, k), self.statistics.input if self.statistics else None
        has_pre_scale = is_head or (shared is not None and shared.pre_scale is not None)
        sizes = (n, k * has_pre_scale, k * is_head, int(shared is not None and self.scheme.activations == "static"))
        codes = torch.empty(n, numerics.padded(k), dtype=numerics.CODE_TYPES[self.scheme.dtype], device="meta")
        vectors: Any = [codes.new_empty(size, dtype=torch.float32) if size else None for size in sizes]
        # Statistics that give no vector are dropped, so that some of the rows can be quantized alone.
        apply = functools.partial((self if any(sizes[1:]) else self._replace(statistics=None)).apply, name)
        parts = numerics.QuantizedWeight(codes, *vectors)
        return QuantizedTensor(Contents(parts, k, self.scheme, self.transposed, deferred=apply), like.dtype)


def layer_shape(weight: Tensor, transposed: bool) -> torch.Size:
    """N and K."""
    return weight.shape[:: -1 if transposed else 1]


def is_conv1d(module: nn.Module) -> bool:
    """transformers' Conv1D is no convolution, but a linear layer whose weight is laid out as [K, N]."""
    return type(module).__name__ == "Conv1D"


def ties(model: nn.Module, buffers: bool = False) -> dict[int, list[str]]:
    """All the names of each parameter, and if asked of each buffer."""
    found = collections.defaultdict(list)
    for members in (model.named_parameters, model.named_buffers)[: 1 + buffers]:
        for name, tensor in members(remove_duplicate=False):
            found[id(tensor)].append(name)
    return found


def choose(model: nn.Module, recipe: Recipe, example_inputs: Any = None) -> dict[str, Choice]:
    """What becomes of each matrix that could be stored, under each of its names."""
    check_patterns(recipe, names.model_names(model))
    orientations = known_orientations(model)
    for name, weight in model.named_parameters():  # Calibration saw how its layers are used.
        if recipe.calibration and (statistics := recipe.calibration.layers.get(names.layer_of(name))):
            orientations.setdefault(id(weight), statistics.transposed)
    if example_inputs is not None:
        orientations = layer_orientations(model, *as_batch(example_inputs)) | orientations
    return choose_among(
        model, recipe, orientations, lambda name: isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding)
    )


def choose_among(
    model: nn.Module, recipe: Recipe, orientations: Mapping[int, bool], is_table: Callable[[str], bool]
) -> dict[str, Choice]:
    """`orientations` holds the candidates, by id, and whether each is laid out as [K, N]."""
    choices: dict[str, Choice] = {}
    for key, tie in ties(model).items():
        weight, layers = model.get_parameter(tie[0]), [names.layer_of(name) for name in tie]
        if key not in orientations or any(map(names.is_adapter, layers)) or not _gains(weight, orientations[key]):
            continue
        is_head = numerics.is_head(*layer_shape(weight, orientations[key]))
        schemes = [scheme_for(recipe, layer, is_head) for layer in layers]
        # One tensor has one scheme. An embedding has no activations, so its tied head's settings count.
        wanted = {scheme for scheme, name in zip(schemes, tie, strict=True) if not is_table(name)} or {schemes[0]}
        if None not in schemes and len(wanted) > 1:
            raise RecipeError(f"{' and '.join(layers)} share one weight. Give them the same overrides.")
        scheme = None if None in schemes else wanted.pop()
        statistics = statistics_for(recipe, layers[schemes.index(scheme)]) if scheme else None
        choices |= dict.fromkeys(tie, Choice(scheme, orientations[key], statistics))
    return choices


def known_orientations(model: nn.Module) -> dict[int, bool]:
    """By the weight's id: whether it is laid out as [K, N]."""
    found: dict[int, bool] = {}
    for module in model.modules():
        transposed = is_conv1d(module)
        is_table = isinstance(module, nn.Embedding) and module.max_norm is None  # max_norm writes to the table.
        members = ["weight"] if transposed or is_table or isinstance(module, nn.Linear) else []
        if isinstance(module, nn.MultiheadAttention):
            members = ["in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"]
        # Under the older weight_norm and under pruning, `weight` is not a parameter at all.
        found |= {
            id(module._parameters[name]): transposed for name in members if module._parameters.get(name) is not None
        }
    return found


def _gains(weight: Tensor, transposed: bool) -> bool:
    """Whether the kernels take this weight, and its padded codes are smaller than it is."""
    if weight.dim() != 2 or weight.dtype not in FLOATS or not weight.numel():
        return False
    _, k = layer_shape(weight, transposed)
    return k <= numerics.MAX_DEPTH and numerics.shrinks(k, weight.dtype)
