"""Gives each of torch's ops a CUDA kernel, which relabels its tensors and runs the CPU kernel."""

import contextlib
import ctypes
import functools
import re
import threading
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from quantpass.core import compat, cpp
from rehearsal import runtime

_KEYS = ("CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
# These take indices or a source on the CPU. Any other op refuses tensors on two devices.
_MIXES_DEVICES = re.compile(r"aten::(copy_|_foreach_copy_|index\.Tensor|index_put|_index_put|_unsafe_index)")
# On a card, these write through pointers that they ask for as read-only, which leaves a copy-on-write mark in place.
_WRITES_UNSEEN = re.compile(r"aten::_(foreach|fused)_\w+_(\.|$)")
_lock = threading.RLock()


@functools.cache
def _library():
    return cpp.load_library((Path(__file__).parent / "labels.cpp").read_text(), ["c10"])


def _label(item, is_cuda):
    label = _library().label_tensor if isinstance(item, torch.Tensor) else _library().label_storage
    label(ctypes.c_void_p(item._cdata), is_cuda)


def _with_memory(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor | torch.UntypedStorage)]


def _unmarked(tensor):
    storage = compat.borrowed_storage(tensor)
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _run(op, *args, **kwargs):
    if op is torch.ops.aten.record_stream.default:
        return None
    with _lock, torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
        given = _with_memory((args, kwargs))
        on_card = [each for each in given if each.device.type == "cuda"]
        on_host = [each for each in given if isinstance(each, torch.Tensor) and each.is_cpu]
        if any(op is torch.ops.aten.copy_.default or each.dim() for each in on_host):
            _check_mix(op, is_blocking=not any(arg is True for arg in args))
        stays = kwargs.get("device") is not None and kwargs["device"].type != "cuda"
        kwargs |= {"device": torch.device("cpu")} if kwargs.get("device") is not None and not stays else {}
        results = []
        try:
            for each in on_card:
                _label(each, False)
            if _WRITES_UNSEEN.match(op.name()):
                args = pytree.tree_map_only(torch.Tensor, _unmarked, args)
            with torch._C._DisableAutocast():
                result = op(*args, **kwargs)
            results = [] if stays else [each for each in _with_memory(result) if not any(each is x for x in given)]
            return result
        finally:
            for each in (*on_card, *results):
                _label(each, True)


def _check_mix(op, is_blocking):
    if not _MIXES_DEVICES.match(op.name()):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got cuda:0 and cpu")
    if is_blocking and runtime.is_capturing():
        raise RuntimeError(f"{op} waits for the card, which is not permitted while a stream is capturing")


def _copy_of_storage(storage, original=torch.UntypedStorage.clone):
    if storage.device.type != "cuda":
        return original(storage)
    return torch.empty(0, dtype=torch.uint8, device="cuda").set_(storage).clone().untyped_storage()


@contextlib.contextmanager
def installed():
    _library().replace_device_guard()
    library = torch.library.Library("aten", "IMPL")
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is replaced.
        for name in filter(lambda name: name.startswith("aten::"), torch._C._dispatch_get_all_op_names()):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            is_neutral = op.is_view or torch.Tag.inplace_view in op.tags or packet in ("_to_copy", "_lazy_clone")
            if has(name, "CUDA") or (not is_neutral and any(has(name, key) for key in _KEYS)):
                library.impl(op, functools.partial(_run, op), "CUDA")
    library.impl("zeros", lambda size, pin_memory=None, **settings: torch.empty(size, **settings).zero_(), "CPU")
    with mock.patch.object(torch.UntypedStorage, "clone", _copy_of_storage):
        yield
