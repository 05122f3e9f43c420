"""Private torch interfaces outside the lowerings, and whatever differs between torch versions."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, ClassVar

import torch
from torch import fx
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from quantpass.core import forks, processor

# Before 2.14, loop reordering keeps pointwise work that follows a reshape out of a Triton template.
EPILOGUES_ACROSS_VIEWS = {"loop_ordering_after_fusion": False} if torch.__version__ < "2.14" else {}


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


def borrowed_storage(tensor: torch.Tensor) -> Any:
    """A storage over the same memory, which does not keep the tensor's memory alive."""
    size = tensor.untyped_storage().nbytes()
    return torch._C._construct_storage_from_data_pointer(storage_address(tensor), tensor.device, size)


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


def never_compile_alone(function: Callable[..., Any]) -> None:
    """Dynamo may trace through the function, but does not compile it when uncompiled code calls it."""
    frames: Any = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))


def input_source(placeholder: fx.Node) -> Any:
    """Where Dynamo found a graph input, or None. Its `.name` is a Python expression."""
    return getattr(placeholder.meta.get("grapharg"), "source", None)


def dynamo_position(placeholder: fx.Node) -> tuple[int | None, bool]:
    """Which of Dynamo's inputs an ATen input is, and whether it is a part of a tensor subclass."""
    description, wrapped = placeholder.meta.get("desc"), False
    while type(description).__name__ == "SubclassGetAttrAOTInput":
        description, wrapped = description.base, True  # type: ignore[union-attr]
    return getattr(description, "idx", None), wrapped


def add_guard(source: Any, holds: Callable[[Any], bool], description: str) -> None:
    """Makes Dynamo reuse the graph being compiled only while `holds(value at source)`."""

    def install(builder: Any, guard: Any) -> None:
        builder.get_guard_manager(guard).add_lambda_guard(holds, [description], guard.user_stack)

    _guard(source, install)


def guard_absence(source: Any, attribute: str) -> None:
    """Makes Dynamo reuse the graph only while the object has no such attribute of its own. It runs no Python."""
    from torch._dynamo.guards import GuardBuilder

    _guard(source, functools.partial(GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=attribute))


def source_named(source: Any, expression: str) -> Any:
    """The source, among those that this one is reached through, that has this name."""
    while source.name != expression:
        source = source.base
    return source


def add_joint_guard(sources: Sequence[Any], holds: Callable[..., bool], description: str) -> None:
    """Makes Dynamo reuse the graph only while `holds(*values at sources)`."""

    def install(builder: Any, guard: Any) -> None:
        call = f"___holds({', '.join(source.name for source in sources)})"
        builder.add_python_lambda_leaf_guard_to_root(
            [call], [description], closure_vars={"___holds": holds, **_closure()}, is_epilogue=True
        )

    _guard(sources[0], install)


def _guard(source: Any, install: Callable[..., None]) -> None:
    torch._guards.TracingContext.get().guards_context.dynamo_guards.add(source.make_guard(install))


def _closure() -> dict[str, Any]:
    """The helpers that Dynamo's source expressions may name."""
    from torch._dynamo.guards import _get_closure_vars

    return _get_closure_vars()


def code_being_compiled() -> CodeType:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().f_code


def source_value(expression: str) -> Any:
    """What one of Dynamo's source expressions stands for in the frame being compiled."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    graph = InstructionTranslator.current_tx().output
    return eval(expression, {"L": graph.local_scope, "G": graph.global_scope, **_closure()})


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


def compilations_of(code: CodeType) -> int:
    return len(torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code))


def forget_compilations(code: CodeType) -> None:
    torch._C._dynamo.eval_frame.reset_code(code)


def compile_aten_graph(module: fx.GraphModule, inputs: list[Any], **settings: Any) -> Any:
    from torch._inductor.compile_fx import compile_fx_inner

    # Newer versions pass the decomposition table along here. Ours cannot be hashed, which would
    # silently switch Inductor's cache off, and nothing after this point needs it.
    settings.pop("get_decomp_fn", None)
    return compile_fx_inner(module, inputs, **settings)


@contextlib.contextmanager
def without_autograd_cache() -> Iterator[None]:
    """AOTAutograd's cache would store Inductor's output alone, without the weight program."""
    from torch._functorch import config

    with config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):  # type: ignore[attr-defined]
        yield


def build_library(source: str) -> Any:
    """C++ source as a ctypes library that is linked to torch. Inductor's cache keeps it."""
    from torch._inductor.codecache import CppCodeCache

    class Cache(CppCodeCache):
        cache: ClassVar[dict[str, Any]] = {}
        cpp_compile_command_flags: ClassVar = {"include_pytorch": True, "shared": True}

    with forks.building():
        return Cache.load(f"{processor.stamp()}\n{source}")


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
