"""How to quantize: one value for the model, and the scheme that it gives each layer."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch.fx.immutable_collections import immutable_dict

from quantpass.errors import RecipeError

CHOICES: dict[str, tuple[Any, ...]] = {
    "dtype": ("int8",),
    "activations": ("dynamic", "float"),
    "weight_scale": ("row", "tensor"),
    "activation_scale": ("row", "tensor"),
    "rotate": (None, True, False),
    "smooth": (None,),
}


class Scheme(NamedTuple):
    """The settings of one layer, with every default resolved."""

    dtype: str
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

    def encode(self) -> str:
        """As text, since an op's arguments cannot hold a tuple of mixed types."""
        return " ".join((*self[:4], "rotated" if self.rotate else "plain"))

    @classmethod
    def decode(cls, text: str) -> "Scheme":
        dtype, activations, weight_scale, activation_scale, rotation = text.split()
        return cls(dtype, activations, weight_scale, activation_scale, rotation == "rotated")


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """How to quantize a model.

    Args:
        dtype: The type of the codes: "int8".
        activations: "dynamic" quantizes each input as it arrives. "float" quantizes weights only.
        weight_scale: One scale for each output "row" of a weight, or one for the "tensor".
        activation_scale: One scale for each "row" (token) of an input, or one for the "tensor".
        rotate: Whether to apply the Hadamard rotation. None takes the best choice for the dtype.
        smooth: Must be None.
        skip: Globs over the names in `named_modules()`. What they match stays in float.
        overrides: Globs, each with the fields that differ there. Later entries win.
    """

    dtype: str = "int8"
    activations: str = "dynamic"
    weight_scale: str = "row"
    activation_scale: str = "row"
    rotate: bool | None = None
    smooth: float | str | None = None
    skip: Sequence[str] = ()
    overrides: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_settings(self._settings())
        object.__setattr__(self, "skip", _patterns(self.skip, "skip"))
        if not isinstance(self.overrides, Mapping):
            raise RecipeError(f"overrides is {self.overrides!r}. Give a dict, such as {_OVERRIDE_EXAMPLE}.")
        frozen = {
            pattern: self._override(pattern, self.overrides[pattern])
            for pattern in _patterns(list(self.overrides), "overrides")
        }
        object.__setattr__(self, "overrides", immutable_dict(frozen))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[Any, ...]:
        """Unlike dict equality, this keeps the order of the overrides, which decides which one wins."""
        overrides = tuple((pattern, frozenset(fields.items())) for pattern, fields in self.overrides.items())
        return (*self._settings().values(), self.skip, overrides)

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


_DEFAULTS = {field: choices[0] for field, choices in CHOICES.items()}
_OVERRIDE_EXAMPLE = "{'lm_head': {'activations': 'float'}}"


def as_recipe(given: Recipe | None) -> Recipe:
    if given is not None and not isinstance(given, Recipe):
        raise RecipeError(f"The recipe is {given!r}. Pass a Recipe, such as Recipe(rotate=False).")
    return given or Recipe()


def recipe_fields(recipe: Recipe) -> dict[str, Any]:
    """The recipe as JSON values, which `Recipe(**fields)` reads. The order of the overrides counts."""
    overrides = {pattern: dict(fields) for pattern, fields in recipe.overrides.items()}
    return recipe._settings() | {"skip": list(recipe.skip), "overrides": overrides}


def scheme_for(recipe: Recipe, layer: str) -> Scheme | None:
    """The scheme of the named layer, or None when the recipe skips it."""
    if any(matches(pattern, layer) for pattern in recipe.skip):
        return None
    settings = recipe._settings()
    for pattern, fields in recipe.overrides.items():
        if matches(pattern, layer):
            settings.update(fields)
    return Scheme(
        settings["dtype"],
        settings["activations"],
        settings["weight_scale"],
        activation_scale="row" if settings["activations"] == "float" else settings["activation_scale"],
        rotate=settings["rotate"] is not False,
    )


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
    if settings["dtype"] == "fp8":
        raise RecipeError(f"{where}This version has no FP8 kernels. Use dtype='int8'.")
    if settings["activations"] == "static":
        raise RecipeError(f"{where}Static scales need calibration, which this version lacks. Use 'dynamic'.")
    if settings["smooth"] is not None:
        raise RecipeError(f"{where}smooth needs calibration, which this version lacks. Leave it at None.")
    for field, value in settings.items():
        if not any(isinstance(value, type(choice)) and value == choice for choice in CHOICES[field]):
            raise RecipeError(f"{where}{field}={value!r} is unknown. Use {' or '.join(map(repr, CHOICES[field]))}.")
    if settings["activations"] == "float" and settings["activation_scale"] == "tensor":
        raise RecipeError(
            f"{where}activation_scale='tensor' cannot go with activations='float', which gives activations no "
            "scale. Drop one of the two."
        )
