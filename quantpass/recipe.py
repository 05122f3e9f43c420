"""How to quantize: one value for the model, and the scheme that it gives each layer."""

import dataclasses
import difflib
import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from torch.fx.immutable_collections import immutable_dict

from quantpass import recipe_file
from quantpass.core import formats
from quantpass.core.formats import Format
from quantpass.errors import RecipeError
from quantpass.statistics import Calibration, LayerStatistics, Settings, another_model

CHOICES: dict[str, tuple[Any, ...]] = {
    "dtype": tuple(formats.IN_RECIPES),
    "activations": ("dynamic", "static", "float"),
    "weight_scale": ("row", "tensor"),
    "activation_scale": ("row", "tensor"),
    "rotate": (None, True, False),
    "smooth": (None, "auto"),  # or an alpha
    "group_size": formats.GROUPS,
    "rounding": ("nearest", "gptq"),
}
# Files and configs leave these out where they have their defaults, so releases that lack them can read the rest.
_OPTIONAL = ("group_size", "rounding")


class Scheme(NamedTuple):
    """The settings of one layer, with every default resolved."""

    dtype: str  # the name of a format
    activations: str
    weight_scale: str
    activation_scale: str
    rotate: bool

    def __str__(self) -> str:
        parts = [f"{self.dtype} {'weight-only' if self.activations == 'float' else self.activations}"]
        parts += ["rotated"] * self.rotate
        parts += ["one weight scale"] * (self.weight_scale == "tensor")
        parts += ["one activation scale"] * (self.activation_scale == "tensor")
        return ", ".join(parts)

    @property
    def format(self) -> Format:
        """Of the weight's codes."""
        return formats.QUANTIZED[self.dtype]

    def rows(self, floats: Format) -> Format:
        """The format of the activation codes, given the one for weight-only layers."""
        return (self.activations != "float" and self.format.rows) or floats

    @property
    def weight_settings(self) -> tuple[Format, bool, bool]:
        """The format, whether to rotate, and whether each row has a scale: all that a weight's codes depend on."""
        return self.format, self.rotate, self.weight_scale == "row"

    def weight_only(self) -> "Scheme":
        return self._replace(activations="float", activation_scale="row")

    @property
    def code_settings(self) -> tuple[Any, ...]:
        """`weight_settings` with the format's name, as a recipe file keeps them beside GPTQ's codes."""
        return (self.dtype, *self.weight_settings[1:])

    def for_experts(self) -> "Scheme":
        """No launch sees all the rows of a stack of experts, so they cannot share a dynamic scale."""
        return self._replace(activation_scale="row") if self.activations == "dynamic" else self

    def encode(self) -> str:
        """As text, for an op's arguments. Pickles hold this text too, so it must not change."""
        return " ".join((*self[:4], "rotated" if self.rotate else "plain"))

    @classmethod
    def decode(cls, text: str) -> "Scheme":
        dtype, activations, weight_scale, activation_scale, rotation = text.split()
        return cls(dtype, activations, weight_scale, activation_scale, rotation == "rotated")


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """How to quantize a model.

    Args:
        dtype: The type of the codes: "int8", "fp8" for e4m3, or "int4". With "int4", heads, embeddings and
            convolutions get int8, unless an override names their dtype.
        activations: "dynamic" quantizes each input as it arrives, "static" by one calibrated scale, and
            "float" quantizes weights only.
        weight_scale: One scale for each output "row" of a weight, or one for the "tensor".
        activation_scale: One scale for each "row" (token) of an input, or one for the "tensor".
        rotate: Whether to apply the Hadamard rotation. None takes the best choice for the dtype.
        smooth: SmoothQuant's alpha, from 0 to 1, or "auto" to choose for each input. It needs calibration.
        skip: Globs over the names in `named_modules()`. What they match stays in float.
        overrides: Globs, each with the fields that differ there. Later entries win.
        group_size: How many int4 codes share a scale: 32, 64 or 128.
        rounding: How int4 codes are chosen: the "nearest", or by "gptq", which needs calibration.
        kv_cache: "int8" makes a transformers model cache its keys and values as rotated int8.
        calibration: The statistics, which `calibrate` and `tune` fill in.

    Example:
        Recipe(dtype="fp8", skip=["lm_head"], overrides={"*.down_proj": {"activations": "float"}})
    """

    dtype: str = "int8"
    activations: str = "dynamic"
    weight_scale: str = "row"
    activation_scale: str = "row"
    rotate: bool | None = None
    smooth: float | str | None = None
    skip: Sequence[str] = ()
    overrides: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    group_size: int = dataclasses.field(default=64, kw_only=True)
    rounding: str = dataclasses.field(default="nearest", kw_only=True)
    kv_cache: str | None = dataclasses.field(default=None, kw_only=True)
    calibration: Calibration | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        _check_settings(self._settings())
        if self.kv_cache not in (None, "int8"):
            raise RecipeError(f"kv_cache={self.kv_cache!r} is unknown. Use None or 'int8'.")
        if not isinstance(self.calibration, Calibration | None):
            raise RecipeError(f"calibration is {self.calibration!r}. Leave it out, and let calibrate() fill it in.")
        object.__setattr__(self, "skip", _patterns(self.skip, "skip"))
        if not isinstance(self.overrides, Mapping):
            raise RecipeError(f"overrides is {self.overrides!r}. Give a dict, such as {_OVERRIDE_EXAMPLE}.")
        frozen = {
            pattern: self._override(pattern, self.overrides[pattern])
            for pattern in _patterns(list(self.overrides), "overrides")
        }
        object.__setattr__(self, "overrides", immutable_dict(frozen))
        for field in () if has_int4(self) else _OPTIONAL:
            if getattr(self, field) != _DEFAULTS[field]:
                raise RecipeError(f"{field}={getattr(self, field)!r} applies only to 4-bit weights. Add dtype='int4'.")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a JSON file. A calibrated recipe's vectors go into a safetensors file beside it."""
        recipe_file.write(Path(path), recipe_fields(self), self.calibration, FIELDS)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Recipe":
        fields, calibration = recipe_file.read(Path(path))
        try:
            return dataclasses.replace(recipe_from(fields), calibration=calibration)
        except RecipeError as error:
            raise RecipeError(f"In {path}: {error}") from error

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[Any, ...]:
        """Unlike dict equality, this keeps the order of the overrides, which decides which one wins."""
        overrides = tuple((pattern, frozenset(fields.items())) for pattern, fields in self.overrides.items())
        digest = self.calibration and self.calibration.digest
        return (*self._settings().values(), self.skip, overrides, self.kv_cache, digest)

    def _settings(self) -> dict[str, Any]:
        return {field: getattr(self, field) for field in CHOICES}

    def _override(self, pattern: str, fields: object) -> Mapping[str, Any]:
        where = f"overrides[{pattern!r}]"
        if not isinstance(fields, Mapping):
            raise RecipeError(f"{where} is {fields!r}. Give the fields that differ, as in {_OVERRIDE_EXAMPLE}.")
        for field in fields:
            if field not in CHOICES:
                raise RecipeError(
                    f"{where} has the unknown field {field!r}.{suggestion(str(field), CHOICES)} "
                    f"An override can set {', '.join(CHOICES)}."
                )
        _check_settings({**_DEFAULTS, **fields}, f"{where}: ")
        return immutable_dict(fields)


FIELDS = (*CHOICES, "skip", "overrides", "kv_cache")
_DEFAULTS = {field: choices[0] for field, choices in CHOICES.items()}
_OVERRIDE_EXAMPLE = "{'lm_head': {'activations': 'float'}}"


def as_recipe(given: Recipe | None) -> Recipe:
    if given is not None and not isinstance(given, Recipe):
        raise RecipeError(f"The recipe is {given!r}. Pass a Recipe, such as Recipe(rotate=False).")
    return given or Recipe()


def recipe_from(given: Any) -> Recipe:
    """From a library's config. config.json holds it as text, since libraries sort keys, and overrides are ordered."""
    fields = json.loads(given) if isinstance(given, str) else given
    if not isinstance(fields, Mapping):
        return as_recipe(fields)
    for field in fields.keys() - FIELDS:
        raise RecipeError(f"The recipe has the unknown field {field!r}.{suggestion(field, FIELDS)} Correct or drop it.")
    return Recipe(**fields)


def recipe_fields(recipe: Recipe) -> dict[str, Any]:
    """The recipe less its calibration, as JSON values, which `Recipe(**fields)` reads. Order counts."""
    overrides = {pattern: dict(fields) for pattern, fields in recipe.overrides.items()}
    settings = {
        field: given
        for field, given in recipe._settings().items()
        if field not in _OPTIONAL or given != _DEFAULTS[field]
    }
    cache = {"kv_cache": recipe.kv_cache} if recipe.kv_cache else {}
    return settings | {"skip": list(recipe.skip), "overrides": overrides} | cache


def has_int4(recipe: Recipe) -> bool:
    return "int4" in (recipe.dtype, *(fields.get("dtype") for fields in recipe.overrides.values()))


def has_gptq(recipe: Recipe) -> bool:
    return "gptq" in (recipe.rounding, *(fields.get("rounding") for fields in recipe.overrides.values()))


def uses_gptq(recipe: Recipe, layer: str) -> bool:
    settings = _settings_for(recipe, layer)
    return settings is not None and (settings["dtype"], settings["rounding"]) == ("int4", "gptq")


def recipe_digest(recipe: Recipe) -> str:
    content = recipe_fields(recipe), recipe.calibration and recipe.calibration.digest
    return hashlib.sha256(repr(content).encode()).hexdigest()


def scheme_for(recipe: Recipe, layer: str, is_head: bool = False, prefers_8_bits: bool = False) -> Scheme | None:
    """What the patterns give this name, or None if they skip it. `plan.plan_weight` has the last word."""
    if (settings := _settings_for(recipe, layer, is_head, prefers_8_bits)) is None:
        return None
    activations = settings["activations"]
    if activations == "static" and recipe.calibration and recipe.calibration.layers.get(layer, True) is None:
        activations = "dynamic"
    scale = {"static": "tensor", "float": "row"}.get(activations, settings["activation_scale"])
    dtype = formats.IN_RECIPES[settings["dtype"]][settings["group_size"]].name
    return Scheme(dtype, activations, settings["weight_scale"], scale, settings["rotate"])


def needed_settings(recipe: Recipe, layer: str) -> Settings | None:
    """The settings that the layer must have been calibrated with, or None if it needs no calibration."""
    settings = _settings_for(recipe, layer)
    if settings is None or (
        settings["smooth"] is None and settings["activations"] != "static" and not uses_gptq(recipe, layer)
    ):
        return None
    rows = "int8" if settings["dtype"] == "int4" else settings["dtype"]
    return Settings(settings["smooth"], settings["rotate"], settings["activations"] == "static", rows)


def statistics_for(recipe: Recipe, layer: str) -> LayerStatistics | None:
    """The statistics that the layer's scheme uses. Raises if the recipe does not hold those that it needs."""
    if (needed := needed_settings(recipe, layer)) is None:
        return None
    if recipe.calibration is None:
        feature = "rounding='gptq'" if needed.smooth is None else f"smooth={needed.smooth!r}"
        feature = "activations='static'" if needed.static else feature
        raise RecipeError(
            f"{layer} has {feature}, which needs calibration. Use the recipe that calibrate(model, batches, recipe) "
            "returns, or the file that quantpass calibrate writes."
        )
    if layer not in recipe.calibration.layers:
        raise another_model(f"it has no statistics for {layer}")
    if (found := recipe.calibration.layers[layer]) is not None:
        had = found.input.settings
        if had.smooth != needed.smooth or (needed.static and had != needed):
            raise RecipeError(f"{layer} was calibrated for {had}, and now has {needed}. Calibrate the changed recipe.")
        if found.rounded is not None and not uses_gptq(recipe, layer):
            return dataclasses.replace(found, rounded=None)
    return found


def _settings_for(
    recipe: Recipe, layer: str, is_head: bool = False, prefers_8_bits: bool = False
) -> dict[str, Any] | None:
    if any(matches(pattern, layer) for pattern in recipe.skip):
        return None
    settings = recipe._settings() | ({"dtype": "int8"} if prefers_8_bits and recipe.dtype == "int4" else {})
    for pattern, fields in recipe.overrides.items():
        if matches(pattern, layer):
            settings.update(fields)
    if settings["rotate"] is None:
        # A float code has its own exponent, so rotation is sure to help it only in a centred head.
        # A static scale is checked by the layer's name alone, so with one, being a head cannot count.
        is_integer = formats.QUANTIZED[settings["dtype"]].is_integer
        settings["rotate"] = is_integer or (is_head and settings["activations"] != "static")
    return settings


def matches(pattern: str, layer: str) -> bool:
    """A pattern that matches a module matches everything inside it."""
    parts = layer.split(".")
    return any(fnmatchcase(".".join(parts[:depth]), pattern) for depth in range(1, len(parts) + 1))


def check_patterns(recipe: Recipe, names: Sequence[str]) -> None:
    """Raises unless each pattern of the recipe matches one of a model's names."""
    for field in ("skip", "overrides"):
        for pattern in getattr(recipe, field):
            if not any(matches(pattern, name) for name in names):
                inner = f"*.{pattern}"
                hint = suggestion(pattern, names)
                if any(matches(inner, name) for name in names):
                    hint = f" Did you mean {inner!r}?"
                raise RecipeError(
                    f"The {field} pattern {pattern!r} matches nothing in this model.{hint} "
                    "Patterns are globs over the whole names in model.named_modules()."
                )


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def _patterns(given: object, field: str) -> tuple[str, ...]:
    patterns = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    for pattern in patterns:
        if not isinstance(pattern, str) or not pattern:
            raise RecipeError(f"{field} holds {pattern!r}. Give module names or globs, such as 'lm_head' or '*.mlp'.")
    return patterns


def _check_settings(settings: Mapping[str, Any], where: str = "") -> None:
    for field, value in settings.items():
        if field == "smooth":
            is_alpha = isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= 1
            if not is_alpha and value not in CHOICES[field]:
                raise RecipeError(f"{where}smooth={value!r} cannot be used. Give an alpha from 0 to 1, or 'auto'.")
            continue
        if not any(isinstance(value, type(choice)) and value == choice for choice in CHOICES[field]):
            raise RecipeError(f"{where}{field}={value!r} is unknown. Use {' or '.join(map(repr, CHOICES[field]))}.")
    if settings["activations"] == "float" and settings["activation_scale"] == "tensor":
        raise RecipeError(
            f"{where}activation_scale='tensor' cannot go with activations='float', which gives activations no "
            "scale. Drop one of the two."
        )
