"""Ways to steer a stand-in card: force a kernel on it, or let it run its trials in the interpreter."""

import pytest
import torch

from quantpass import Recipe
from quantpass.lowering import sources
from quantpass.lowering.triton import template, tiles
from quantpass.lowering.triton.choosing import sites
from quantpass.runtime import ops
from quantpass.testing import stand_in

TEMPLATED = [f"sm_{capability}" for capability in tiles.ARCHITECTURES]
CANDIDATES = [
    (f"sm_{capability}", kind, name)
    for capability, architecture in tiles.ARCHITECTURES.items()
    for kind, gemms in architecture.gemms.items()
    for name in gemms
]
# A model's type and a recipe, for each kind of GEMM.
SCHEMES = {
    "int8": (torch.bfloat16, Recipe()),
    "fp8": (torch.bfloat16, Recipe("fp8")),
    "half": (torch.bfloat16, Recipe(activations="float")),
    "float": (torch.float32, Recipe(activations="float")),
}


def shrink(monkeypatch, target="sm_90"):
    """With one multiprocessor, the large tiles start at 65 or 129 rows, and programs loop over them."""
    monkeypatch.setitem(stand_in.CARDS, target, stand_in.CARDS[target]._replace(multiprocessors=1))
    monkeypatch.setattr(sites, "_TIMED_ROWS", {"skinny": 16, "medium": 20, "large": 20})


def force(monkeypatch, kernel, quantizer=None):
    """Every GEMM gets this kernel. With "vendor", every other op does too, unless `quantizer` names its kernel."""
    candidates = sites.Site.candidates

    def only(site):
        if site.op is ops.QUANTIZE and quantizer:
            return [quantizer]
        if site.op is not ops.SCALED_MM and kernel != "vendor":
            return candidates(site)
        (name,) = (name for name in candidates(site) if name in (kernel, site.card.kernel_name(kernel)))
        return [name]

    monkeypatch.setattr(sites.Site, "candidates", only)


def run_trials(monkeypatch, clock):
    """`clock(wrapper)` gives each candidate's time."""
    interpreter = pytest.importorskip("quantpass.testing.interpreter", exc_type=ModuleNotFoundError)
    monkeypatch.setattr(stand_in, "runner", lambda card: interpreter.InterpretedRunner(card, clock))
    monkeypatch.setenv("QUANTPASS_AUTOTUNE", "1")


def edit_templates(monkeypatch, *edits):
    """Each edit is the start of a template's name, some of its text, and what replaces that."""
    original = sources.kernel_source

    def edited(package, file):
        source = original(package, file)
        for name, right, wrong in edits:
            assert not file.startswith(name) or right in source
            source = source.replace(right, wrong) if file.startswith(name) else source
        return source

    monkeypatch.setattr(sources, "kernel_source", edited)
    monkeypatch.setattr(template, "kernel_template", sources.kernel_template.__wrapped__)
