"""Reads torch.compile's `mode` and `options`, which hold Recipe fields, `autotune` and Inductor options."""

import dataclasses
import typing
from collections.abc import Mapping
from typing import Any

from quantpass.errors import OptionError
from quantpass.recipe import FIELDS, Recipe, suggestion


def read_options(
    recipe: Recipe, mode: str | None, options: Mapping[str, Any] | None
) -> tuple[Recipe, bool, dict[str, Any]]:
    """The recipe with the options' fields applied, whether a GPU may time its kernels, and the Inductor options."""
    from torch._inductor import config, list_mode_options

    modes = list_mode_options()
    if mode is not None and mode not in modes:
        raise OptionError(f"mode={mode!r} is unknown. Use one of {', '.join(modes)}.")
    inductor, fields, autotune = dict(modes[mode or "default"]), {}, True
    known = config.get_config_copy() if options else {}
    for given, value in (options or {}).items():
        name = str(given).replace("-", "_")
        if name in FIELDS:
            fields[name] = value
        elif name == "autotune":
            if not isinstance(autotune := value, bool):
                raise OptionError(f"The option 'autotune' is {value!r}. Give it a bool.")
        elif name in known:
            kind = config.get_type(name)
            if typing.get_origin(kind) is None and isinstance(kind, type) and not isinstance(value, kind):
                raise OptionError(f"The Inductor option {name!r} is {value!r}. Give it a {kind.__name__}.")
            inductor[name] = value
        else:
            raise OptionError(
                f"The option {given!r} is unknown.{suggestion(name, [*FIELDS, 'autotune', *known])} Options are the "
                f"Recipe fields ({', '.join(FIELDS)}), autotune, and those in torch._inductor.list_options()."
            )
    if inductor.get("freezing"):
        raise OptionError("freezing turns weights into float constants, which hides them from quantpass. Drop it.")
    return dataclasses.replace(recipe, **fields), autotune, inductor
