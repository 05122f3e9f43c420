"""Ways to run a model: by the definitions of the ops, and on each target's kernels."""

import contextlib
import copy
import dataclasses
from unittest import mock

import pytest
import torch
from grids import slow
from torch.utils import _pytree as pytree

from quantpass import Backend, QuantizedTensor, Recipe, lowering, quantize_
from quantpass.choices import Choice
from quantpass.compiler.backend import compile_graph
from quantpass.compiler.in_place.parts import Part
from quantpass.compiler.inputs import describe_inputs
from quantpass.offloading import ops as offload_ops
from quantpass.offloading.graphs import handle_positions
from quantpass.passes.place_weights import place_weights
from quantpass.recipe import Scheme
from quantpass.runtime import image_ops
from quantpass.tensor import RULES, from_float, rules
from quantpass.testing import emit

# Inductor's cpp.simdlen picks the instruction set. No vector unit is one bit wide.
_CPU_SETTINGS = {"cpu": {}, "avx2": {"cpp.simdlen": 256}, "portable": {"cpp.simdlen": 1}}

REAL_GPU = pytest.param("cuda", marks=pytest.mark.gpu)
GPUS = ["sm_80", "sm_89", "sm_90"]
DEVICES = ["cpu", "sm_90", REAL_GPU]
TARGETS = [*_CPU_SETTINGS, "sm_75", slow("sm_80"), slow("sm_89"), "sm_90", REAL_GPU]
FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def error(actual, expected):
    """The relative L2 error over all outputs. It is NaN if either side has one."""
    leaves = [pytree.tree_leaves(side) for side in (actual, expected)]
    assert [(t.shape, t.dtype) for t in leaves[0]] == [(t.shape, t.dtype) for t in leaves[1]]
    a, e = (torch.cat([t.double().flatten() for t in side]) for side in leaves)
    return ((a - e).norm() / e.norm().clamp_min(1e-300)).item()


def dynamic(tensor, axis=0):
    torch._dynamo.mark_dynamic(tensor, axis)
    return tensor


def by_definition(unit, fakes, settings):
    """Takes Inductor's place: the graph runs node by node, so that each op is its plain PyTorch definition."""
    if handle_positions(unit.graph):
        place_weights(unit.graph)
        for wait in unit.calls(offload_ops.WAIT):
            wait.update_arg(2, int(wait.meta["work"].subs(dict.fromkeys(wait.meta["work"].free_symbols, 1))))
        unit.module.recompile()
    return lambda args: unit.module(*args)


def quantizing_any_size():
    """Tests use tiny layers to be quick, and still want them quantized."""
    return mock.patch.multiple("quantpass.plan", _SMALLEST=(0, 0, 0), _FILLED=0, _saves_memory=lambda weight: True)


@contextlib.contextmanager
def without_kernels():
    """Compiled graphs, and the matmuls of uncompiled stored weights, run by the definitions. Nothing needs g++."""

    def kernel(layer, rows):
        return lambda args: layer.compute(rows, args[1].view(rows, *layer.shape), *args[2:])

    with (
        mock.patch("quantpass.compiler.backend.lower", by_definition),
        mock.patch("quantpass.compiler.eager.kernels.kernel_for", kernel),
        mock.patch("quantpass.runtime.image_kernels.run", image_ops.IMAGE_CHAIN),
        mock.patch("quantpass.compiler.eager._prepared_backward", return_value=None),
        mock.patch.dict(RULES, {torch.ops.aten.embedding.default: rules.embedding}),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


class Definition:
    """A model compiled `by_definition`, with the graphs that the passes made."""

    def __init__(self, model, recipe=None, dynamic=None):
        self.units, self.graphs, self.unchained = [], {}, []

        def build(unit, fakes, settings):
            self.units.append(unit)
            return by_definition(unit, fakes, settings)

        def keep_graph(name, unit):
            self.graphs[name] = unit.text()
            if name == "inline_small":
                self.unchained.append(unit.copy())

        def backend(module, inputs):
            chosen = recipe or Recipe()
            return compile_graph(
                module, inputs, describe_inputs(module, inputs, chosen), chosen, build, after_pass=keep_graph
            )

        self.compiled = torch.compile(model, backend=backend, dynamic=dynamic)

    def __call__(self, *args, **kwargs):
        with torch._dynamo.config.patch(recompile_limit=64):
            return self.compiled(*args, **kwargs)

    def calls(self, op):
        """In the graphs as they are before the CPU's last passes, which hide our ops within others."""
        return [node for unit in self.unchained for node in unit.calls(op)]

    @property
    def reasons(self):
        """For each matmul with a weight: None, or why it stays in float."""
        return [decision.choice.reason for unit in self.units for decision in unit.decisions]


def by_gemms(model, recipe=None):
    """`Definition`, with convolutions as a GPU has them."""
    definition, device = Definition(model, recipe), dataclasses.replace(lowering.DEVICES["cpu"], convolves=False)
    return mock.patch.dict(lowering.DEVICES, cpu=device)(definition.__call__)


def on_target(target, model, *args, recipe=None):
    """The model on a target's kernels, as a function of CPU tensors."""
    if target == "cuda":
        return _on_real_gpu(model, recipe)
    if target == "avx2" and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("needs AVX2")
    if target == "sm_75" and any(getattr(leaf, "dtype", None) == torch.bfloat16 for leaf in args):
        pytest.skip("this card has no bf16")
    with torch._inductor.config.patch(_CPU_SETTINGS.get(target, {})):
        return emit(model, args, target="cpu" if target in _CPU_SETTINGS else target, recipe=recipe).run


def _on_real_gpu(model, recipe):
    moved = copy.deepcopy(model).cuda() if isinstance(model, torch.nn.Module) else model
    compiled = torch.compile(moved, backend=Backend(recipe or Recipe()))

    def run(*args):
        cast = torch.is_autocast_enabled("cpu")
        with torch.autocast("cuda", torch.get_autocast_dtype("cpu")) if cast else contextlib.nullcontext():
            outputs = compiled(*pytree.tree_map_only(torch.Tensor, _same_layout_on_gpu, args))
        return pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, outputs)

    return run


def _same_layout_on_gpu(tensor):
    whole = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
    return whole.cuda().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def assert_same_state(actual, expected):
    """Bit for bit, with the same tensors quantized in the same way."""
    states = [model.state_dict() | dict(model.named_buffers()) for model in (actual, expected)]
    assert states[0].keys() == states[1].keys()
    for name, tensor in states[1].items():
        other = states[0][name]
        assert (type(other), other.dtype) == (type(tensor), tensor.dtype), name
        if isinstance(tensor, QuantizedTensor):
            assert other.scheme == tensor.scheme, name
            for ours, theirs in zip(other.parts, tensor.parts, strict=True):
                assert ours is theirs is None or torch.equal(ours, theirs), name
        assert torch.equal(other, tensor), name
    assert len(list(actual.parameters())) == len(list(expected.parameters())), "the ties differ"


def blocks_that_reach(method, monkeypatch):
    """A list that gets each block, but no lone layer, whose `Part` calls this method."""
    blocks, run = [], getattr(Part, method)
    monkeypatch.setattr(Part, method, lambda part, *call: blocks.extend([part][part.is_layer :]) or run(part, *call))
    return blocks


_RECIPES = {
    "int8": Recipe(),
    "fp8": Recipe("fp8"),
    "one scale": Recipe(weight_scale="tensor", rotate=False),
    "int4": Recipe("int4"),
    "int4 unrotated": Recipe("int4", activations="float", rotate=False, group_size=32),
}
FORMATS = (*_RECIPES, "uint4g32", "uint4g32 sorted", "uint8g128", "fp8g128", "nvfp4")


def store_as(name, model):
    """Quantizes a model by one of our recipes, or into groups such as other tools' files have."""
    if name in _RECIPES:
        return quantize_(model, _RECIPES[name])
    choice = Choice(Scheme(name.split()[0], "float", "row", "row", False))
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            order = torch.randperm(layer.in_features, dtype=torch.int32) if "sorted" in name else None
            weight = from_float(layer.weight if order is None else layer.weight[:, order], choice)
            layer.weight = torch.nn.Parameter(weight.with_parts(weight.parts._replace(order=order)), False)
    return model
