"""Imports each integration once its library has been imported, whichever of the two comes first.

That lets `import quantpass` open a converted folder, without importing a library that the user may not need.
"""

import copy
import importlib
import importlib.abc
import importlib.util
import re
import sys
import warnings
from typing import Any

from quantpass.errors import UnsupportedLibraryError

LOWEST_VERSIONS = {"transformers": (5, 9), "diffusers": (0, 39)}
# A library's module, and the integration that needs it.
_INTEGRATIONS = {
    "transformers.modeling_utils": "transformers",
    "diffusers.models.modeling_utils": "diffusers",
    "diffusers.hooks.group_offloading": "group_offload",
    "peft.tuners.lora.layer": "peft",
}


def install() -> None:
    sys.meta_path.insert(0, _Finder())
    for module in _INTEGRATIONS.keys() & sys.modules.keys():
        _integrate(module)


def check_version(library: str, lowest: tuple[int, int] | None = None) -> None:
    found, lowest = sys.modules[library].__version__, lowest or LOWEST_VERSIONS.get(library, (0, 0))
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < lowest:
        needed = "{}>={}.{}".format(library, *lowest)
        raise UnsupportedLibraryError(f"quantpass needs {needed}, and this is {found}. Run pip install '{needed}'.")


def _integrate(module: str) -> None:
    """A failure must not break the import of the library, which the user may want for float models only."""
    library = module.partition(".")[0]
    try:
        check_version(library)
        importlib.import_module(f"{__package__}.{_INTEGRATIONS[module]}")
    except Exception as error:
        warnings.warn(f"{library} will not work with quantpass weights or checkpoints: {error}", stacklevel=1)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.searching: set[str] = set()

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in _INTEGRATIONS or name in self.searching:
            return None
        self.searching.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching.remove(name)
        if spec is not None:
            spec.loader = copy.copy(spec.loader)
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                _integrate(name)

            spec.loader.exec_module = exec_module
        return spec
