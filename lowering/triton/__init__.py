"""Lowerings for GPUs: to the Triton templates in kernels/, or to the vendor route."""

import importlib.util

import torch
from torch import fx
from torch._inductor.virtualized import V

from quantpass.core.formats import FLOATS
from quantpass.errors import MissingCompilerError, UnsupportedDeviceError
from quantpass.lowering.operands import Device
from quantpass.lowering.triton import cards
from quantpass.lowering.triton.cards import card
from quantpass.lowering.triton.choosing import trials
from quantpass.lowering.triton.choosing.chooser import choose
from quantpass.lowering.triton.choosing.sites import Site
from quantpass.lowering.triton.experts import lower_expert_mm
from quantpass.lowering.triton.gemm import lower_scaled_mm
from quantpass.lowering.triton.quantize import lower_quantize

_OLDEST, _FIRST_BF16 = 70, 80  # as for Inductor


def _check(device: torch.device, dtype: torch.dtype | None = None) -> None:
    if importlib.util.find_spec("triton") is None:
        raise MissingCompilerError(
            "The GPU kernels need Triton, which is not installed. Install a CUDA build of torch."
        )
    if (card(device).capability or _OLDEST) < _OLDEST:
        raise UnsupportedDeviceError(
            f"{device} is {card(device).target}, and torch.compile needs sm_{_OLDEST} or newer. "
            "Move the model to the CPU."
        )
    if dtype == torch.bfloat16 and (card(device).capability or _FIRST_BF16) < _FIRST_BF16:
        raise UnsupportedDeviceError(
            f"{device} is {card(device).target}, for which torch.compile cannot build bf16 code. "
            "Run the model in fp16 or fp32."
        )


def _kernel(node: fx.Node, given: str | None) -> str:
    """The passes choose for their ops. An op that came another way, or was saved on another card, chooses now."""
    site = Site.of(node, V.graph.aot_mode)
    return given if given is not None and given in site.candidates() else choose([site])[site].kernel


DEVICE = Device(
    lower_quantize,
    lower_scaled_mm,
    lower_expert_mm,
    FLOATS.__getitem__,
    _check,
    trials.SETTINGS,
    multiplies=lambda device, format: format in card(device).formats,
    has_experts=lambda device: card(device).architecture is not None,
    kernel=_kernel,
    working_on=lambda device: cards.working_on(device),
)
