"""Runs a module's linear layers on the kernels with no graph, whether its weights are stored or float."""

import concurrent.futures
import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from quantpass.choices import SKIPPED
from quantpass.compiler import names, weight_cache, weight_program
from quantpass.compiler.eager import on_cpu
from quantpass.compiler.in_place.blocks import is_linear, may_gain
from quantpass.core import compat
from quantpass.core.layouts import MATRICES
from quantpass.core.libraries import is_conv1d
from quantpass.core.numerics import QuantizedWeight
from quantpass.graph.steps import Quantize
from quantpass.plan import Weight, layer_of, plan_weight
from quantpass.recipe import Recipe, scheme_for
from quantpass.runtime import write_detection
from quantpass.sharding.fsdp import is_managed
from quantpass.tensor import QuantizedTensor, from_float
from quantpass.tensor.contents import Contents

_MATMULS = {F.linear, torch.addmm, torch.mm, torch.matmul, torch.einsum, Tensor.matmul, Tensor.__matmul__}


class FloatLayers:
    """Finds a module's linear layers that have float weights. An empty result is cached until the module changes."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.dicts, self.versions = module, list[Any](), -1
        self.found: list[nn.Module] | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "FloatLayers":
        return FloatLayers(copy.deepcopy(self.module, memo))

    def now(self) -> list[nn.Module] | None:
        """The layers, or None if the module has a float weight that only a graph can quantize."""
        if self.found != [] or sum(map(compat.dict_version, self.dicts)) != self.versions:
            dicts = [part for each in self.module.modules() for part in (each._parameters, each._modules)]
            self.found, self.dicts = _float_layers(self.module), dicts
            self.versions = sum(map(compat.dict_version, dicts))
        return self.found


def _float_layers(module: nn.Module) -> list[nn.Module] | None:
    found = []
    for each in module.modules():
        for name, weight in each._parameters.items():
            if weight is None or isinstance(weight, QuantizedTensor) or name in vars(each).get(SKIPPED, ()):
                continue
            if is_linear(each) and name == "weight" and type(weight) is nn.Parameter and not is_managed(each):
                if may_gain(weight.shape, weight.dtype, 0):
                    found.append(each)
            elif sum(size > 1 for size in weight.shape) > 1 and not isinstance(each, nn.Embedding):
                is_filter = isinstance(each, nn.Conv1d | nn.Conv2d | nn.Conv3d) and name == "weight"
                if may_gain(weight.shape, weight.dtype, each.groups if is_filter else 0):  # type: ignore[arg-type]
                    return None
    return found


@contextlib.contextmanager
def building_libraries(module: nn.Module, recipe: Recipe) -> Iterator[None]:
    """Builds the kernel libraries for uncompiled calls in a thread while Dynamo traces, so no later call waits.

    A build error is ignored here, since it is raised again where the library is needed.
    """
    weight = next((weight for weight in module.parameters() if weight.dim() == 2 and weight.is_cpu), None)
    with concurrent.futures.ThreadPoolExecutor(1, "quantpass") as pool:
        if isinstance(weight, QuantizedTensor):
            pool.submit(on_cpu.library_for, weight.dtype, weight.scheme)
        elif weight is not None and (scheme := scheme_for(recipe, "")):
            pool.submit(write_detection.library)
            pool.submit(on_cpu.library_for, weight.dtype, scheme)
        yield


class OnKernels(TorchFunctionMode):
    """Within this, a matmul by the weight of one of `layers` uses its codes, which compiled graphs share."""

    def __init__(self, layers: list[nn.Module], root: nn.Module, recipe: Recipe, owner: weight_cache.Owner) -> None:
        """`owner` stands for this root and recipe in the weight cache, which keeps the codes while it lives."""
        super().__init__()
        self.layers = {id(each.weight): each for each in layers}
        self.root, self.recipe, self.owner = root, recipe, owner

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _MATMULS:
            args = [self._stored(arg) if id(arg) in self.layers else arg for arg in args]
        return function(*args, **kwargs or {})

    def _stored(self, weight: Tensor) -> Tensor:
        entry, key = weight_cache.current(weight), (id(self.owner), id(self.layers[id(weight)]))
        stored = weight_cache.made_from(entry, self.owner, key, key, functools.partial(self._quantize, weight, entry))
        return weight if stored is None else stored

    def _quantize(self, weight: Tensor, entry: weight_cache.Entry, values: Tensor) -> QuantizedTensor | None:
        layout = MATRICES[is_conv1d(self.layers[id(weight)])]
        tie = names.names_in(self.root, weight)
        (n, k), layers = layout.ordered(weight.shape), tuple(map(layer_of, tie))
        readers = tuple(layer_of(name) for name in tie if is_linear(self.root.get_submodule(name.rpartition(".")[0])))
        # A layer that has been taken out of the model has no name there.
        described = Weight(layers or ("weight",), readers or ("weight",), n, k, weight.dtype, layout)
        choice = plan_weight(self.recipe, described).with_statistics(self.recipe)
        if choice.scheme is None:
            return None
        if choice.rounded is not None:
            return from_float(values, choice)
        if choice.statistics is not None:
            choice.statistics.check(choice.layer, values)
        pre_scale, input_scale = (None if vector is None else vector.to(weight.device) for vector in choice.vectors)
        format, rotate, per_row = choice.scheme.weight_settings
        step = Quantize((n, k, *layout.ordered(weight.stride()), 0), (format.name, rotate, per_row, choice.centred))
        others = [] if pre_scale is None else [pre_scale]
        codes, scales, *head = weight_program.result_of(step, weight, others, self.owner, entry)
        spread, mean = head or (pre_scale, None)
        parts = QuantizedWeight(codes, scales, spread, mean, input_scale)
        return QuantizedTensor(Contents(parts, k, choice.scheme, layout), weight.dtype)
