"""One weight's entry in the plan, and what `quantize_` records of the plan on a model."""

from typing import Literal, NamedTuple

from torch import Tensor

from quantpass.core.layouts import WeightLayout
from quantpass.errors import RecipeError
from quantpass.recipe import Recipe, Scheme, statistics_for, uses_gptq
from quantpass.statistics import LayerStatistics, Rounded

# Attributes of modules. Pickled models hold them, and can name `Choice` too.
RECIPE = "_quantpass_recipe"  # on the model: the recipe that it was quantized with
RECIPE_DIGEST = "_quantpass_recipe_digest"  # on each of its modules
CODES_ITS_CACHE = "_quantpass_int8_cache"  # on the first block of a model whose key-value cache is int8
SKIPPED = "_quantpass_skipped"  # the names of the module's own parameters that the recipe skipped


class Choice(NamedTuple):
    """How one weight is quantized. Exactly one of `scheme` and `reason` is set."""

    scheme: Scheme | None
    layout: WeightLayout = WeightLayout.PLAIN
    statistics: LayerStatistics | None = None  # from calibration, once `with_statistics` has looked them up
    role: Literal["layer", "head", "embedding"] = "layer"
    centred: bool = False  # whether its columns lose their mean and spread before rounding
    layer: str = ""  # the name that the recipe was read for
    reason: str | None = None  # why it stays in float

    def in_float(self, reason: str) -> "Choice":
        return self._replace(scheme=None, statistics=None, reason=reason)

    def with_statistics(self, recipe: Recipe) -> "Choice":
        """Raises if the scheme needs statistics that the recipe lacks."""
        choice = self._replace(statistics=statistics_for(recipe, self.layer) if self.scheme else None)
        if choice.statistics and choice.takes_gptq(recipe) and choice.rounded is None:
            raise RecipeError(
                f"The calibration has no GPTQ codes for {self.layer} as {self.scheme}. Calibrate the changed recipe."
            )
        return choice

    def takes_gptq(self, recipe: Recipe) -> bool:
        """Experts would each need statistics of their own, and are rounded to the nearest codes."""
        is_4_bit = self.scheme is not None and self.scheme.format.bits == 4
        return is_4_bit and self.layout.is_matrix and not self.centred and uses_gptq(recipe, self.layer)

    @property
    def rounded(self) -> Rounded | None:
        """The codes that calibration chose, if they are for this scheme."""
        found = self.statistics.rounded if self.statistics else None
        return found if found and self.scheme and found.settings == self.scheme.code_settings else None

    @property
    def vectors(self) -> tuple[Tensor | None, Tensor | None]:
        """The calibrated pre-scale and static input scale, where the scheme uses them."""
        if self.scheme is None or self.statistics is None:
            return None, None
        found = self.statistics.input
        return found.pre_scale, found.input_scale if self.scheme.activations == "static" else None
