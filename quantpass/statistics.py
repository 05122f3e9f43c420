"""What calibration measured for each layer. A Recipe carries it, and a pickled model names these classes."""

import dataclasses
import functools
import hashlib
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantpass.core import formats, numerics
from quantpass.core.layouts import WeightLayout
from quantpass.errors import RecipeError

_SAMPLES = 64


class Settings(NamedTuple):
    """The fields of a recipe that an input's statistics depend on."""

    smooth: float | str | None
    rotate: bool
    static: bool
    dtype: str = "int8"


@dataclasses.dataclass(frozen=True, eq=False)
class InputStatistics:
    """The vectors for one input. The layers that read it share them, so it is quantized once for all."""

    settings: Settings
    rule: str  # how the pre-scale was chosen, for people
    pre_scale: Tensor | None  # fp32 [K]
    input_scale: Tensor | None  # fp32 [1]
    unsmoothed_scale: Tensor | None  # what `input_scale` would be with no pre-scale
    producers: tuple[str, ...] = ()  # the parameters whose rows could take the pre-scale instead


class Rounded(NamedTuple):
    """The codes that GPTQ chose for a weight."""

    codes: Tensor
    scales: Tensor
    settings: tuple[Any, ...]  # the format's name, whether it is rotated, and whether each row has a scale
    checksum: int  # of the float weight


@dataclasses.dataclass(frozen=True, eq=False)
class LayerStatistics:
    shape: tuple[int, ...]  # of the parameter
    transposed: bool | str  # its layout, as files have it
    sample: Tensor  # of its values, to tell this weight from another model's
    input: InputStatistics
    rounded: Rounded | None = None

    @property
    def layout(self) -> WeightLayout:
        return WeightLayout(self.transposed)

    def check(self, layer: str, weight: Tensor) -> None:
        """Raises unless this is the calibrated weight. A cast or a fine-tuning moves it too little to count.

        With GPTQ, a fine-tuning counts, since the codes would not have it.
        """
        self.check_shape(layer, weight.shape)
        if (sample_of(weight) - self.sample).norm() > 0.5 * self.sample.norm():
            raise another_model(f"{layer} has other values there")
        if self.rounded is not None and checksum_of(weight) != self.rounded.checksum:
            raise another_model(f"GPTQ chose the codes of {layer} for other values")

    def check_shape(self, layer: str, shape: Sequence[int]) -> None:
        if tuple(shape) != self.shape:
            raise another_model(f"{layer} is {list(self.shape)} there and {list(shape)} here")


class Calibration:
    """The statistics of each layer, by name. None marks a layer that no batch reached, and that gets dynamic scales."""

    def __init__(self, layers: Mapping[str, LayerStatistics | None]) -> None:
        self.layers = dict(layers)

    def flatten(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """As JSON values and tensors."""
        inputs = list(dict.fromkeys(layer.input for layer in self.layers.values() if layer is not None))
        numbers = {shared: index for index, shared in enumerate(inputs)}
        description: dict[str, Any] = {
            "inputs": [
                {**_described(each.settings), "rule": each.rule, "producers": each.producers} for each in inputs
            ],
            "layers": {
                name: layer and {"shape": layer.shape, "transposed": layer.transposed, "input": numbers[layer.input]}
                for name, layer in self.layers.items()
            },
        }
        tensors = {f"sample.{name}": layer.sample for name, layer in self.layers.items() if layer is not None}
        for name, layer in self.layers.items():
            if layer is not None and (rounded := layer.rounded) is not None:
                description["layers"][name] |= {"rounded": list(rounded.settings), "checksum": rounded.checksum}
                tensors |= {f"codes.{name}": rounded.codes, f"scales.{name}": rounded.scales}
        for each, index in numbers.items():
            tensors |= {f"{key}.{index}": part for key in _VECTORS if (part := getattr(each, key)) is not None}
        return description, tensors

    @classmethod
    def unflatten(cls, description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> "Calibration":
        """Raises KeyError, TypeError or ValueError for what does not fit, since kernels trust these sizes."""
        inputs = [
            InputStatistics(
                settings=Settings(**{field: each[field] for field in Settings._fields if field in each}),
                rule=str(each["rule"]),
                producers=tuple(map(str, each["producers"])),
                **{key: tensors.get(f"{key}.{index}") for key in _VECTORS},
            )
            for index, each in enumerate(description["inputs"])
        ]
        layers: dict[str, LayerStatistics | None] = {}
        for name, given in description["layers"].items():
            layers[name] = given and LayerStatistics(
                tuple(given["shape"]),
                WeightLayout(given["transposed"]).in_files,
                tensors[f"sample.{name}"],
                inputs[given["input"]],
            )
            if (layer := layers[name]) is not None and "rounded" in given:
                codes, scales = tensors[f"codes.{name}"], tensors[f"scales.{name}"]
                layers[name] = dataclasses.replace(
                    layer, rounded=Rounded(codes, scales, tuple(given["rounded"]), given["checksum"])
                )
            if (layer := layers[name]) is not None and not _is_sound(layer):
                raise ValueError(f"the statistics of {name} do not fit its shape, or are not finite and positive")
        return cls(layers)

    @functools.cached_property
    def digest(self) -> str:
        description, tensors = self.flatten()
        digest = hashlib.sha256(repr(description).encode())
        for tensor in tensors.values():
            digest.update(tensor.numpy().tobytes())
        return digest.hexdigest()

    def __repr__(self) -> str:
        return f"<calibration of {sum(layer is not None for layer in self.layers.values())} layers>"


_VECTORS = ("pre_scale", "input_scale", "unsmoothed_scale")


def _described(settings: Settings) -> dict[str, Any]:
    """Files leave out the default dtype, so an int8 calibration's digest does not depend on that field."""
    return {
        field: value for field, value in settings._asdict().items() if (field, value) != ("dtype", formats.INT8.name)
    }


def another_model(evidence: str) -> RecipeError:
    return RecipeError(
        f"The recipe was calibrated on another model: {evidence}. Calibrate this one. To compile its blocks one "
        "by one, or inside a function, call quantize_ with the recipe first."
    )


def sample_of(weight: Tensor) -> Tensor:
    steps, weight = torch.arange(_SAMPLES, device=weight.device), weight.detach().flatten(1)
    rows, columns = steps * weight.shape[0] // _SAMPLES, steps * 37 % _SAMPLES * weight.shape[1] // _SAMPLES
    return weight[rows, columns].float().cpu()


def checksum_of(weight: Tensor) -> int:
    """Of the values in bf16, so that a cast between that and fp32 does not change it."""
    return zlib.crc32(weight.detach().bfloat16().contiguous().view(torch.uint8).cpu().numpy().data)


def _is_sound(layer: LayerStatistics) -> bool:
    if not layer.layout.fits(layer.shape):
        return False
    if (rounded := layer.rounded) is not None:
        blanks = numerics.blank_weight(
            torch.empty(0, device="meta"), formats.QUANTIZED[rounded.settings[0]], *layer.layout.sizes(layer.shape)
        )
        if any(
            (part.dtype, part.shape) != (blank.dtype, blank.shape)
            for part, blank in zip(rounded[:2], blanks, strict=True)
        ):
            return False
    shared, k = layer.input, layer.layout.inputs(layer.shape)
    parts = zip((getattr(shared, key) for key in _VECTORS), (k, 1, 1), strict=True)
    return (
        (layer.sample.dtype, layer.sample.shape) == (torch.float32, (_SAMPLES,))
        and (shared.input_scale is not None) == (shared.unsmoothed_scale is not None) == shared.settings.static
        and all(
            (part.dtype, part.shape) == (torch.float32, (size,)) and bool((part.isfinite() & (part > 0)).all())
            for part, size in parts
            if part is not None
        )
    )
