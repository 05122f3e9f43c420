"""Where a convolution's windows lie. Images are [batch, *positions, channels], with one to three positions."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from quantpass.core.layouts import WeightLayout


class Axis(NamedTuple):
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    def outputs(self, size: Any) -> Any:
        return (size + 2 * self.padding - self.span) // self.stride + 1


class Geometry(NamedTuple):
    axes: tuple[Axis, ...]

    @classmethod
    def of(cls, taps: Sequence[int], *settings: Sequence[int]) -> "Geometry":
        """From the stride, padding and dilation as torch takes them: one number may serve every axis."""
        full = [list(each) * (len(taps) // len(each)) for each in settings]
        return cls(tuple(Axis(*map(int, numbers)) for numbers in zip(taps, *full, strict=True)))

    @classmethod
    def decode(cls, numbers: Sequence[int]) -> "Geometry":
        return cls(tuple(Axis(*numbers[start : start + 4]) for start in range(0, len(numbers), 4)))

    def encode(self) -> list[int]:
        """For an op's arguments."""
        return [number for axis in self.axes for number in axis]

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def layout(self) -> WeightLayout:
        """The best one for the filters."""
        is_apart = all(not a.padding and (a.taps == 1 or a.taps == a.span == a.stride) for a in self.axes)
        return WeightLayout.PATCHES if is_apart else WeightLayout.FILTERS

    def outputs(self, images: Sequence[Any]) -> list[Any]:
        """The batch and the positions of the result, from the images' shape."""
        return [images[0], *(axis.outputs(size) for axis, size in zip(self.axes, images[1:-1], strict=True))]

    def patches(self, images: Tensor) -> Tensor:
        """Windows that do not overlap, as rows in the order of `WeightLayout.PATCHES`."""
        k = self.taps * images.shape[-1]
        for place, axis in reversed(list(enumerate(self.axes, 1))):
            end = images.shape[place] // axis.taps * axis.taps
            kept = images[(slice(None),) * place + (slice(0, end, axis.stride if axis.taps == 1 else 1),)]
            images = kept if self.taps == 1 else kept.unflatten(place, (-1, axis.taps))
        if self.taps > 1:
            last = images.dim() - 1
            images = images.permute(0, *range(1, last, 2), last, *range(2, last, 2))
        return images.reshape(-1, k)

    def windows(self, images: Tensor) -> Tensor:
        """Any windows, as rows in the order of `WeightLayout.FILTERS`."""
        k = self.taps * images.shape[-1]
        images = F.pad(images, [0, 0, *(axis.padding for axis in reversed(self.axes) for _ in range(2))])
        for place, axis in enumerate(self.axes, 1):
            images = images.unfold(place, axis.span, axis.stride)[..., :: axis.dilation]
        return images.movedim(len(self.axes) + 1, -1).reshape(-1, k)
