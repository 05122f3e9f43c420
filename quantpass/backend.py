"""The Dynamo backend: trace to ATen, run the passes, and hand the result to Inductor."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from quantpass import compat, forks, gradients, names, offloaded, twins
from quantpass.options import read_options
from quantpass.passes.unit import Unit
from quantpass.recipe import Recipe, as_recipe, check_patterns, recipe_digest
from quantpass.sharding.fsdp import RECIPE_DIGEST
from quantpass.weights import WeightProgram

# Takes the ATen graph, its fake inputs and Inductor's settings, and returns what runs it.
Finish = Callable[[Unit, list[Any], dict[str, Any]], Callable[[list[Any]], Any]]


@dataclasses.dataclass(unsafe_hash=True)  # Not frozen, since Dynamo's registry sets an attribute on it.
class Backend:
    """A torch.compile backend that quantizes by `recipe`.

    torch.compile's `options` may hold Recipe fields, which replace the recipe's, and Inductor options.
    With `autotune=False`, a GPU checks its kernels but times none.
    """

    recipe: Recipe = dataclasses.field(default_factory=Recipe)
    __name__ = "quantpass"  # what Dynamo's messages call it

    def __post_init__(self) -> None:
        self.recipe = as_recipe(self.recipe)

    def __call__(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        # Inductor takes seconds to import, so what needs it waits for the first compilation.
        from torch._inductor.compile_fx import compile_fx

        from quantpass import lowering

        recipe, autotune, inductor_options = read_options(self.recipe, mode, options)
        origins = names.find_origins(module, example_inputs, recipe)
        if not origins:  # With no weights there is nothing to quantize, and gradients can keep flowing.
            settings = lowering.inductor_settings(example_inputs, inductor_options)
            with lowering.working_on(example_inputs):
                return compile_fx(module, example_inputs, config_patches=settings)
        _check_patterns(recipe)
        finish = functools.partial(quantize_and_lower, autotune=autotune)
        return compile_graph(module, example_inputs, origins, recipe, inductor_options, finish)


int8_backend = Backend()
fp8_backend = Backend(Recipe(dtype="fp8"))


def _check_patterns(recipe: Recipe) -> None:
    """A block that `quantize_` has stored by this recipe has been checked already, by the whole model's names."""
    model = names.compiled_model() if recipe.skip or recipe.overrides else None
    if model is not None and vars(model).get(RECIPE_DIGEST) != recipe_digest(recipe):
        check_patterns(recipe, names.model_names(model))


def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    origins: Mapping[int, names.Origin],
    recipe: Recipe,
    options: dict[str, Any],
    finish: Finish,
) -> Callable[..., Any]:
    """Traces a Dynamo graph to ATen for inference, and passes it to `finish`."""
    from torch._inductor.compile_fx import compile_fx

    from quantpass import lowering
    from quantpass.passes.decompose import decompositions
    from quantpass.passes.place_weights import place_weights

    origins = twins.with_twins(module, origins, recipe)
    room = offloaded.launch_room(module, origins)
    if room < math.inf:
        options = offloaded.inductor_options(options)
    settings = lowering.inductor_settings(inputs, options, place_weights)

    def aten_compiler(aten: fx.GraphModule, fakes: Sequence[Any], **given: Any) -> Callable[[list[Any]], Any]:
        return finish(dataclasses.replace(Unit.from_aten(aten, recipe, origins), room=room), list(fakes), given)

    def trace() -> Any:
        with forks.building(), compat.without_autograd_cache(), lowering.working_on(inputs):
            return compile_fx(module, inputs, aten_compiler, settings, decompositions())

    return compat.releasing_inputs(gradients.compile_for_inference(module, trace))


def quantize_and_lower(unit: Unit, fakes: list[Any], settings: dict[str, Any], autotune: bool) -> WeightProgram:
    from quantpass.passes.pipeline import run_passes

    unit.autotune = autotune
    run_passes(unit)
    handles = offloaded.handle_positions(unit.graph)
    return WeightProgram(unit.weight_steps, lower(unit, fakes, settings), handles)


def lower(unit: Unit, fakes: list[Any], settings: dict[str, Any]) -> Any:
    """Inductor's output for a graph that has been through the passes."""
    added = [node.meta["val"] for node in unit.graph.find_nodes(op="placeholder")[len(fakes) :]]
    # Codes keep their addresses from call to call, so CUDA graphs need not copy them.
    static = [*settings.pop("static_input_idxs", ()), *range(len(fakes), len(fakes) + len(added))]
    return compat.compile_aten_graph(unit.module, fakes + added, static_input_idxs=static, **settings)
