"""Lets a model with a LoRA on stored experts be compiled.

peft parametrizes the stack in every call, for which torch swaps a tensor subclass with itself. It refuses that while
anything has a weak reference to the parameter, and Dynamo keeps one to each parameter that it has traced.
"""

from typing import Any

import torch
from peft.tuners.lora import layer
from torch import nn

from quantpass.integrations import methods
from quantpass.tensor import QuantizedTensor


@torch.compiler.disable
def _on_an_untraced_parameter(original: Any, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    members, name = wrapper.get_base_layer()._parameters, wrapper.parameter_name
    if not isinstance(weight := members.get(name), QuantizedTensor):
        return original(wrapper, *args, **kwargs)
    with torch.inference_mode(False):
        members[name] = nn.Parameter(weight.detach(), weight.requires_grad)
    try:
        return original(wrapper, *args, **kwargs)
    finally:
        members[name] = weight


if hasattr(layer, "ParamWrapper"):  # from peft 0.17 on
    methods.wrap(layer.ParamWrapper, "forward", _on_an_untraced_parameter)
