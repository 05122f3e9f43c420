"""Dynamo's private interfaces: its guards, its sources, and the frame that it is compiling."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import fx

_guards: Any = torch._C._dynamo.guards


def likeness_test(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Tests that as many tensors are distinct, and equal to these in all but their values and addresses."""
    sizes, strides = [list(each.shape) for each in tensors], [list(each.stride()) for each in tensors]
    guards = _guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return guards.check if guards.check(*tensors) else lambda *others: False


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
