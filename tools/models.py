"""Turns a command's MODEL into a model and the inputs to call it with."""

import dataclasses
import importlib
import os
import re
import sys
from pathlib import Path

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from quantpass.core.batches import as_batch
from quantpass.errors import ModelError
from quantpass.tools.hub_inputs import from_hub
from quantpass.tools.samples import Texts
from quantpass.tools.workload import Request, Workload

_FACTORY = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*")
_CONTRACT = "A factory takes no arguments, and returns (model, inputs). inputs is a tensor, a tuple or a dict."


def load_workload(request: Request) -> Workload:
    if is_factory(request.model):
        workload = _from_factory(request)
        workload.model.to(dtype=request.dtype)  # transformers casts its own, and keeps some parts in fp32.
    else:
        workload = from_hub(request)

    def placed(tensor: Tensor) -> Tensor:
        return tensor.to(request.device, request.dtype if tensor.is_floating_point() else None)

    workload.model.eval().to(request.device)
    batches, padded = pytree.tree_map_only(Tensor, placed, (workload.batches, workload.padded))
    return dataclasses.replace(workload, batches=batches, padded=padded)


def _from_factory(request: Request) -> Workload:
    if request.batch or request.tokens or request.texts != Texts() or request.images or not request.head:
        raise ModelError("A factory makes its own inputs. Drop --batch, --tokens, --text, --image and --no-head.")
    module_name, name = request.model.split(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        raise ModelError(f"Cannot import {module_name}: {error}. Install it, or run from its folder.") from error
    if not callable(factory := getattr(module, name, None)):
        raise ModelError(f"{module_name} has no function {name}. {_CONTRACT}")
    made = factory()
    if not (isinstance(made, tuple) and len(made) == 2 and isinstance(made[0], nn.Module)):
        raise ModelError(f"{request.model} returned a {type(made).__name__}. {_CONTRACT}")
    return Workload(made[0], [as_batch(made[1])])


def is_factory(name: str) -> bool:
    return _FACTORY.fullmatch(name) is not None and not Path(name).exists()
