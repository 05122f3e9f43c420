"""The Dynamo backend, and the one driver that takes a graph through the passes and Inductor."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, fx
from torch._ops import OpOverload

from quantpass.choices import CODES_ITS_CACHE, RECIPE_DIGEST
from quantpass.compiler import gradients, names, stored_matmuls
from quantpass.compiler.inputs import describe_inputs
from quantpass.compiler.names import LookUp
from quantpass.compiler.options import read_options
from quantpass.core import call_stack, compat, forks, kernel_cache, progress
from quantpass.errors import RecipeError
from quantpass.graph.origins import Origin
from quantpass.graph.unit import Unit
from quantpass.offloading.graphs import handle_positions, launch_capacity, offload_options
from quantpass.recipe import Recipe, as_recipe, check_patterns, recipe_digest

# Turns a graph that has been through the passes into a function of a list of its inputs.
# It also gets the fake inputs and Inductor's settings.
Build = Callable[[Unit, list[Any], dict[str, Any]], Callable[[list[Any]], Any]]


@dataclasses.dataclass(unsafe_hash=True)  # Not frozen, since Dynamo's registry sets an attribute on it.
class Backend:
    """A torch.compile backend that quantizes by `recipe`.

    torch.compile's `options` may hold Recipe fields, which replace the recipe's, and Inductor options.
    With `autotune=False`, a GPU checks its kernels but times none.

    Example:
        fast = torch.compile(model, backend=Backend(Recipe(activations="float")))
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
        recipe, autotune, inductor_options = read_options(self.recipe, mode, options)
        origins = describe_inputs(module, example_inputs, recipe)
        if not origins:  # With no weights there is nothing to quantize, and gradients can keep flowing.
            return _compile_fx(module, example_inputs, inductor_options)
        _check_patterns(recipe)
        _check_cache(recipe)
        return compile_graph(
            module, example_inputs, origins, recipe, lower, inductor_options, autotune=autotune, caches=True
        )


int8_backend = Backend()
fp8_backend = Backend(Recipe(dtype="fp8"))


@forks.building()
def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    origins: Mapping[int, Origin],
    recipe: Recipe,
    build: Build,
    options: Mapping[str, Any] | None = None,
    *,
    autotune: bool = True,
    only_decides: bool = False,
    caches: bool = False,
    after_pass: Callable[[str, Unit], None] | None = None,
) -> Callable[..., Any]:
    """Traces a Dynamo graph to ATen for inference, runs the passes, builds the result, and wraps it.

    With `only_decides`, no pass but `decide` runs, so `build` gets the float graph.
    With `caches`, `build` must be Inductor, and a later process reuses the result.
    """
    # These need Inductor, which takes seconds to import.
    from quantpass import lowering
    from quantpass.compiler.cached import CachedProgram
    from quantpass.compiler.decompositions import decompositions
    from quantpass.compiler.pipeline import run_passes
    from quantpass.passes.decide import decide
    from quantpass.passes.merge_siblings import MAX_SIBLINGS
    from quantpass.passes.place_weights import place_weights

    capacity, options = launch_capacity(module, origins, MAX_SIBLINGS), dict(options or {})
    options = offload_options(options) if capacity < math.inf else options

    @compat.without_trial_builds()
    def compile_aten(aten: fx.GraphModule, fakes: Sequence[Any], **settings: Any) -> Callable[[list[Any]], Any]:
        unit = Unit.from_aten(
            aten, recipe, origins, look_up=LookUp(recipe), launch_capacity=capacity, autotune=autotune
        )
        if only_decides:
            decide(unit)
            return build(unit, list(fakes), settings)
        run_passes(unit, after_pass)
        handles, given = handle_positions(unit.graph), unit.graph.find_nodes(op="placeholder")
        written = [place for place, node in enumerate(given) if any(_writes(user, node) for user in node.users)]
        with progress.shown("building kernels"), lowering.without_facts():
            return CachedProgram(unit.weight_steps, build(unit, list(fakes), settings), handles, written)

    refusing_backward = gradients.detach_inputs(module)
    # A card checks and chooses its kernels in the passes, and offloading numbers its weights anew in each process.
    caches &= capacity == math.inf and all(given.is_cpu for given in inputs if isinstance(given, Tensor))
    stages = {"inner_compile": compile_aten, "decompositions": decompositions(not only_decides)}
    with compat.autograd_cache(caches), stored_matmuls.left_to_the_passes():
        facts = repr((recipe_digest(recipe), dict(origins))) if caches else ""
        compiled = _compile_fx(module, inputs, options, place_weights, facts=facts, **stages)
    return compat.releasing_inputs(refusing_backward(compiled))


def _writes(user: fx.Node, node: fx.Node) -> bool:
    """The graph is functional, but for a last copy into each input that it changes."""
    return isinstance(user.target, OpOverload) and user.target._schema.is_mutable and user.args[0] is node


def lower(unit: Unit, fakes: list[Any], settings: dict[str, Any]) -> Any:
    """Builds a graph with Inductor."""
    added = [node.meta["val"] for node in unit.graph.find_nodes(op="placeholder")[len(fakes) :]]
    # Codes keep their addresses from call to call, so CUDA graphs need not copy them.
    static = [*settings.pop("static_input_idxs", ()), *range(len(fakes), len(fakes) + len(added))]
    return compat.compile_aten_graph(unit.module, fakes + added, static_input_idxs=static, **settings)


@forks.building()
def _compile_fx(
    module: fx.GraphModule, inputs: Sequence[Any], options: Any, *last_passes: Any, facts: str = "", **stages: Any
) -> Any:
    from torch._inductor.compile_fx import compile_fx

    from quantpass import lowering

    settings = lowering.inductor_settings(inputs, options, *last_passes, facts=facts)
    with lowering.working_on(inputs), progress.shown("compiling a graph"), kernel_cache.explaining_failed_writes():
        return compile_fx(module, inputs, config_patches=settings, **stages)


def _check_patterns(recipe: Recipe) -> None:
    """Skips a block that `quantize_` stored by this recipe, which checked the patterns against the whole model."""
    model = call_stack.compiled_model() if recipe.skip or recipe.overrides else None
    if model is not None and vars(model).get(RECIPE_DIGEST) != recipe_digest(recipe):
        check_patterns(recipe, names.model_names(model))


def _check_cache(recipe: Recipe) -> None:
    model = call_stack.compiled_model() if recipe.kv_cache else None
    if recipe.kv_cache and not (model is not None and any(CODES_ITS_CACHE in vars(each) for each in model.modules())):
        raise RecipeError(
            "A backend changes nothing in a model, so it cannot give it an int8 cache. Give kv_cache to "
            "quantpass.compile, or to quantize_ before torch.compile."
        )
