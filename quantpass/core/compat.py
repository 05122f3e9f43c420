"""Whatever differs between torch versions, and the private calls on tensors and Inductor that several layers share."""

import contextlib
import functools
import gc
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

# Before 2.14, loop reordering keeps pointwise work that follows a reshape out of a Triton template.
EPILOGUES_ACROSS_VIEWS = {"loop_ordering_after_fusion": False} if torch.__version__ < "2.14" else {}
CPP_STANDARD = "-std=c++17" if torch.__version__ < "2.12" else "-std=c++20"  # of torch's headers


def triton_overrides(base: Any) -> Any:
    """Before 2.14, a pad or a slice assignment forgets its mask when it reads a value of the same kernel."""
    from torch._inductor.virtualized import V

    class Overrides(base):
        @staticmethod
        def masked(mask: Any, body: Any, other: Any) -> Any:
            ops, result = V.get_ops_handler(), base.masked(mask, body, other)
            chosen = ops.where(mask, result, ops.constant(other, result.dtype))
            chosen.mask_vars = result.mask_vars  # It is valid outside this mask too.
            return chosen

    return Overrides if torch.__version__ < "2.14" else base


is_copy_on_write = torch._C._is_cow_tensor  # type: ignore[attr-defined]
storage_address = torch._C._data_address  # type: ignore[attr-defined]  # Unlike data_ptr(), it is no request to write.


_guards: Any = torch._C._dynamo.guards
dict_version = _guards.dict_version  # It differs after any change to the dict.
restrided = _guards._reinterpret_tensor  # `as_strided`, in a fraction of the time


def borrowed_storage(tensor: torch.Tensor) -> Any:
    """A storage over the same memory, which does not keep the tensor's memory alive."""
    size = tensor.untyped_storage().nbytes()
    return torch._C._construct_storage_from_data_pointer(storage_address(tensor), tensor.device, size)


def storage_uses(tensor: torch.Tensor) -> int:
    """How many tensors lie in its storage, itself included."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) - 1


def multi_tensor_writes() -> list[Any]:
    """The `_foreach` ops and fused optimizers that change their first list of tensors, and have a CUDA kernel."""
    pattern = re.compile(r"aten::(_(?:foreach|fused)_\w+_)(?:\.(\w+))?")
    names = filter(None, map(pattern.fullmatch, torch._C._dispatch_get_all_op_names()))
    found = [name for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name[0], "CUDA")]
    return [getattr(getattr(torch.ops.aten, name[1]), name[2] or "default") for name in found]


def has_tangents() -> bool:
    """Whether forward-mode differentiation is under way."""
    return torch.autograd.forward_ad._current_level >= 0


def dispatcher_has_work() -> bool:
    """Whether autocast, forward-mode AD, a dispatch mode or a function transform would act on the next op."""
    state = torch._C
    return (
        state._is_any_autocast_enabled()
        or has_tangents()
        or state._len_torch_dispatch_stack() > 0
        or state._are_functorch_transforms_active()
    )


def arguments_by_name(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call can give any argument by position or by keyword. Those that it leaves out are missing here too."""
    return dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | dict(kwargs)


def releasing_inputs(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a graph so that its first call drops the weak references that tracing took to its inputs.

    `module.to()` swaps a tensor subclass in place, which torch refuses while any such reference
    lives. Dynamo drops them itself only for backends that were named by a string.
    """
    from torch._dynamo.symbolic_convert import InstructionTranslator

    context = torch._guards.TracingContext.get()
    modes = (context.fake_mode, getattr(InstructionTranslator.current_tx().output, "_old_fake_mode", None))
    tables = [mode.fake_tensor_converter.meta_converter.describer.lookup_tensor for mode in modes if mode]
    tables.append(context.tensor_to_context)

    def run(*args: Any) -> Any:
        if tables and torch.__version__ < "2.14" and any(map(is_traceable_wrapper_subclass, args)):
            gc.collect()  # A trace that Dynamo gave up and restarted has such tables too.
        while tables:
            tables.pop().clear()
        return compiled(*args)

    return run


def compile_aten_graph(module: fx.GraphModule, inputs: list[Any], **settings: Any) -> Any:
    from torch._inductor.compile_fx import compile_fx_inner

    # Newer versions pass the decomposition table along here. Ours cannot be hashed, which would
    # silently switch Inductor's cache off, and nothing after this point needs it.
    settings.pop("get_decomp_fn", None)
    # Bundling would switch it off too, and it serves the graphs that AOTAutograd's cache refuses.
    with torch._functorch.config.patch(bundled_autograd_cache=False):
        return compile_fx_inner(module, inputs, **settings)


def without_bookkeeping(compiled: Any) -> Any:
    """Inductor's wrapper itself. What surrounds it matters only in the first call."""
    return getattr(compiled, "current_callable", compiled)


def autograd_cache(is_used: bool) -> Any:
    """Within this, AOTAutogradCache keeps all that `inner_compile` returns, or else nothing."""
    from torch._functorch import config

    off = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}
    return config.patch({"bundled_autograd_cache": True} if is_used else off)  # type: ignore[attr-defined]


def kernels_as_text() -> Any:
    """Within this, a wrapper holds each Triton kernel as a string, and so can run without being in a file.

    From 2.16 on they are plain definitions, which Triton reads back from the wrapper's file.
    """
    from unittest import mock

    from torch._inductor.codegen.wrapper import PythonWrapperCodegen

    return mock.patch.object(PythonWrapperCodegen, "defines_triton_kernels_as_code", return_value=False, create=True)


def cache_folder() -> Path:
    """Ours, within Inductor's."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir(), "quantpass")


def is_tracing() -> bool:
    """Whether this thread is running on fake tensors, as export and AOTAutograd do."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_tracing_for_a_backend() -> bool:
    """Whether this thread is recording ATen ops for torch.compile, and not for export."""
    is_recording = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    # `aot_compile` and `standalone_compile`, which vLLM uses, have this context and no CompileContext.
    return is_recording and torch._guards.TracingContext.try_get() is not None and not torch.compiler.is_exporting()


@contextlib.contextmanager
def building_for(march: str) -> Iterator[None]:
    """Makes Inductor's C++ compiler use this -march. Before 2.14 that has no setting."""
    from unittest import mock

    from torch._inductor import config, cpp_builder

    original = cpp_builder._get_optimization_cflags

    def flags(*args: Any, **kwargs: Any) -> Any:
        found = original(*args, **kwargs)
        return torch.utils._pytree.tree_map(lambda flag: f"march={march}" if flag == "march=native" else flag, found)

    if march == "native":
        yield
        return
    has_setting = hasattr(config.cpp, "march")
    with (
        config.patch({"cpp.march": march}) if has_setting else mock.patch.object(cpp_builder, original.__name__, flags)
    ):
        yield


@contextlib.contextmanager
def without_trial_builds() -> Iterator[None]:
    """Inductor spends seconds on a trial build for each x86 instruction set. A recent compiler knows them all."""
    from torch._inductor import config

    with config.patch({"cpp.vec_isa_ok": True} if config.cpp.vec_isa_ok is None and _knows_every_x86() else {}):
        yield


@functools.cache
def _knows_every_x86() -> bool:
    if platform.machine() != "x86_64" or (compiler := shutil.which(os.environ.get("CXX", "g++"))) is None:
        return False
    return not subprocess.run(
        [compiler, "-mamx-tile", "-mavx512bf16", "-E", "-xc++", os.devnull], capture_output=True
    ).returncode


def vector_extensions() -> list[str]:
    """The vector extensions of this processor that Inductor builds for."""
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    return str(isa).split() if (isa := pick_vec_isa()) else []


def changed_program(
    program: Any, module: Any = None, signature: Any = None, state: Any = None, constants: Any = None
) -> Any:
    """A new ExportedProgram, with these in place of its own."""
    module, signature = module or program.graph_module, signature or program.graph_signature
    return program._update(module, signature, state_dict=state, constants=constants)


def composite_decompositions() -> dict[Any, Callable[..., Any]]:
    """Export keeps ops such as `linear` whole unless these are in its table. torch.compile never sees them."""
    from torch._export.utils import _is_cia_op

    return {op: rule for op, rule in torch.export.default_decompositions().items() if _is_cia_op(op)}


def fsdp_groups(state: Any) -> list[Any]:
    """The groups of parameters that one `fully_shard` made. Older versions have at most one."""
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def size_range(shape_env: Any, size: Any) -> tuple[int, int | None]:
    """The least and the greatest value that a symbolic size can take. None is no limit."""
    import sympy

    bounds = shape_env.bound_sympy(sympy.sympify(size))
    low, high = (int(end) if isinstance(end, sympy.Integer) else None for end in (bounds.lower, bounds.upper))
    return max(low or 0, 0), high


def triton_build() -> str:
    """Triton's version, and a digest of its files and its assembler."""
    import triton
    from torch.utils import _triton

    return f"triton {triton.__version__} ({_triton.triton_hash_with_backend()[:8]})"


def traced_range(size: int | torch.SymInt) -> tuple[int, int | None]:
    """`size_range` for a size of a fake tensor."""
    return size_range(size.node.shape_env, size.node.expr) if isinstance(size, torch.SymInt) else (size, size)


def size_hint(sizes: Any, size: Any) -> int:
    """The size in the example input, with no guard."""
    if hasattr(sizes, "optimization_hint"):
        return sizes.optimization_hint(size)
    return sizes.size_hint(size, fallback=8192)
