"""Private torch interfaces outside the lowerings, and whatever differs between torch versions."""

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
from types import CodeType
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


def likeness_test(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Tests that as many tensors are distinct, and equal to these in all but their values and addresses."""
    sizes, strides = [list(each.shape) for each in tensors], [list(each.stride()) for each in tensors]
    guards = _guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return guards.check if guards.check(*tensors) else lambda *others: False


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


def never_compile_alone(function: Callable[..., Any]) -> None:
    """Dynamo may trace through the function, but does not compile it when uncompiled code calls it."""
    frames: Any = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))


def is_traced_for_quantpass() -> bool:
    """Whether the graph that Dynamo is tracing will go to one of our backends. Dynamo keeps the result."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    backend = InstructionTranslator.current_tx().output.compiler_fn
    for wrapped in ("_torchdynamo_orig_backend", "compiler_fn"):
        backend = getattr(backend, wrapped, backend)
    return backend.__module__.startswith("quantpass.")


is_traced_for_quantpass._dynamo_marked_constant = True  # type: ignore[attr-defined]  # The decorator imports Dynamo.


def was_read_from(variable: str, attribute: str) -> bool:
    """Whether a variable of the function that Dynamo is tracing is such an attribute of some object, unchanged.

    It does not look at the value, so no guard is added. Outside Dynamo it is always true.
    """
    from torch._dynamo.symbolic_convert import tls

    if (root := getattr(tls, "current_tx", None)) is None:
        return True
    source = root.output.current_tx.symbolic_locals[variable].source
    return source is not None and source.name.endswith((f".{attribute}", f"['{attribute}']"))


was_read_from._dynamo_marked_constant = True  # type: ignore[attr-defined]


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


def changes_objects() -> bool:
    """Whether the frame being compiled leaves a Python object from outside changed."""
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting

    effects, outside = (
        InstructionTranslator.current_tx().output.side_effects,
        AttributeMutationExisting | ValueMutationExisting,
    )
    changed = [each for each in effects._get_modified_vars() if isinstance(each.mutation_type, outside)]

    def is_restored(variable: Any) -> bool:
        """Whether each attribute ends as the constant that it is now."""
        stores, now = effects.store_attr_mutations.get(variable, {}), vars(variable).get("value")
        return bool(stores) and all(
            new.is_python_constant() and new.as_python_constant() is getattr(now, name, stores)
            for name, new in stores.items()
        )

    return not all(map(is_restored, changed))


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


@contextlib.contextmanager
def noting_graph_breaks(found: list[str]) -> Iterator[None]:
    """Adds where and why Dynamo broke a graph within this. It keeps a list of all its breaks."""
    breaks = torch._dynamo.utils.graph_break_reasons
    earlier = len(breaks)
    yield
    for each in breaks[earlier:]:
        frame, reason = each.user_stack[-1], each.reason.strip().partition("\n")[0]
        found.append(f"{Path(frame.filename).name}:{frame.lineno} in {frame.name}: {reason}")


def recompile_of(code: CodeType) -> str:
    """Which function Dynamo is compiling once more, and the guard that failed."""
    failures = torch._dynamo.utils.guard_failures.get(code)
    reason = re.sub(r"^\d+/\d+: |\s+# .*", "", str(failures[-1]).splitlines()[0]) if failures else "a guard failed"
    return f"{Path(code.co_filename).name}:{code.co_firstlineno} in {code.co_name}: {reason}"


def compilations_of(code: CodeType) -> int:
    return len(_guards_of(code))


def _guards_of(code: CodeType) -> list[Any]:
    """Those of each graph that Dynamo has for the code."""
    return [entry.guard_manager for entry in torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code)]


def forget_compilations(code: CodeType) -> None:
    torch._C._dynamo.eval_frame.reset_code(code)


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
def tracing_for_every_size(most_graphs: int, one_too: bool) -> Iterator[None]:
    """Makes one graph serve all sizes above 1, whether or not two are equal. With `one_too`, it serves 0 and 1 too.

    Floats stay constants, which saves a second trace. A hook that is added later leads to a new graph.
    """
    from unittest import mock

    from torch._subclasses import fake_impls
    from torch.fx.experimental import _config as shapes

    exact: Any = fake_impls._compute_stride

    def strides(*view: Any, size_oblivious: bool = False) -> Any:
        """Inductor would ask whether the batch is above 1 for a view of a slice, although the strides are the same."""
        general = exact(*view, size_oblivious=True) if shapes.backed_size_oblivious else None
        return general or exact(*view, size_oblivious=size_oblivious)

    dynamo = {"specialize_float": True, "skip_nnmodule_hook_guards": False, "recompile_limit": most_graphs}
    with (
        shapes.patch(backed_size_oblivious=one_too, use_duck_shape=False),  # type: ignore[attr-defined]
        torch._dynamo.config.patch(dynamo),
        mock.patch.object(fake_impls, "_compute_stride", strides) if one_too else contextlib.nullcontext(),
    ):
        yield


def symbolic_attribute(name: str | None) -> Any:
    """Within this, Dynamo takes a module's int of that name for a size, and guards only on what the code asks of it."""
    config: Any = torch.compiler.config
    return (
        config.patch(dynamic_sources=rf"{config.dynamic_sources},.*\b{name}\b".lstrip(","))
        if name
        else contextlib.nullcontext()
    )


def without_compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs a graph that Dynamo has for the function if its guards hold, and otherwise the function itself."""
    return torch._dynamo.run(function)


def guarded_sources(function: Callable[..., Any]) -> Iterator[tuple[dict[str, Any], list[tuple[str, str]]]]:
    """For each of the function's graphs: a scope, and each expression that its guards read, with its parent's.

    The expressions call the function's arguments `L`.
    """

    def below(manager: Any) -> Iterator[tuple[str, str]]:
        pairs = manager.get_key_value_managers().values() if isinstance(manager, _guards.DictGuardManager) else ()
        for child in filter(None, (*manager.get_child_managers(), *(each for pair in pairs for each in pair))):
            yield child.get_source(), manager.get_source()
            yield from below(child)

    for guards in _guards_of(function.__code__):
        yield (guards.global_scope or {}) | (guards.closure_vars or {}), list(below(guards.root))


def size_guard_outcomes(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[Any, bool]:
    """For each of the function's graphs, whether its guards on symbolic sizes hold. Empty if they cannot run alone."""
    if torch._dynamo.config.enable_cpp_symbolic_shape_guards:
        return {}
    managers = _guards_of(function.__code__)
    return {each: all(guard(arguments) for guard in each.root.get_epilogue_lambda_guards()) for each in managers}


def settings_test() -> Callable[[], bool]:
    """Tests that torch's global settings, such as the default dtype, and its function modes are still as now."""
    state, modes = _guards.GlobalStateGuard(), torch.overrides._get_current_function_mode_stack
    active, depth = modes(), torch._C._len_torch_function_stack
    return lambda: state.check() and (modes() == active if depth() else not active)


def not_one_graph() -> tuple[type[Exception], ...]:
    """What `fullgraph=True` raises for code that plain torch.compile would break up or leave uncompiled."""
    errors = torch._dynamo.exc
    return errors.Unsupported, errors.UserError, errors.FailOnRecompileLimitHit, errors.TorchRuntimeError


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
