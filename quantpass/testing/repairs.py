"""What Triton's interpreter needs before it computes what a GPU would. All of it is undone on exit."""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

# libdevice has no interpreter form. These are torch's functions of the same meaning.
_SAME_NAME = "acos asin atan atan2 ceil cos cosh erf erfc exp exp2 expm1 floor fmod isinf isnan log log1p log2 pow"
_LIBDEVICE = {name: name for name in f"{_SAME_NAME} rsqrt signbit sin sinh sqrt tan tanh trunc".split()}
_LIBDEVICE |= {"nearbyint": "round", "rint": "round", "fast_expf": "exp", "div_rn": "div"}
# The types that the interpreter holds as raw bits.
_RAW = {"bf16": (torch.bfloat16, torch.uint16), "fp8e4nv": (torch.float8_e4m3fn, torch.uint8)}


@contextlib.contextmanager
def repaired(arguments: Sequence[torch.Tensor]) -> Iterator[None]:
    """Within this, calling a @triton.jit function interprets it. It may touch only `arguments`."""
    spans = [(storage.data_ptr(), storage.nbytes()) for storage in (t.untyped_storage() for t in arguments)]
    builder: dict[str, Any] = {
        "cast_impl": _cast,
        "create_fp_to_fp": _cast,
        "create_dot": _dot,
        "binary_op": _widening(InterpreterBuilder.binary_op),
        "create_masked_load": _checked(InterpreterBuilder.create_masked_load, spans, "load", mask_at=0),
        "create_masked_store": _checked(InterpreterBuilder.create_masked_store, spans, "store", mask_at=1),
    }
    functions: dict[str, Any] = {name: _elementwise(getattr(torch, ours)) for name, ours in _LIBDEVICE.items()}
    # Triton works out whether each integer operation overflows, then drops the answer unless it is debugging.
    options = dataclasses.replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    with contextlib.ExitStack() as stack:
        # Triton patches the language modules that it finds among a function's globals.
        scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        stack.callback(scope.restore)
        for patch in (
            mock.patch.object(JITFunction, "__call__", _call),
            # Triton 3.6 calls int() on an array of one element, which NumPy 2.4 refuses.
            mock.patch.object(tl.tensor, "__index__", lambda self: int(self.handle.data.item())),
            mock.patch.multiple(InterpreterBuilder, **builder),
            mock.patch.object(interpreter.interpreter_builder, "options", options),
            mock.patch.multiple(triton_helpers.libdevice, **functions),
            # The interpreter would combine these one element at a time.
            mock.patch.multiple(triton_helpers, max2=_reduction(np.max), min2=_reduction(np.min)),
            mock.patch.multiple(tl, flip=_flip, inline_asm_elementwise=_assembly),
            np.errstate(all="ignore"),  # Lanes that are masked off may divide by zero.
        ):
            stack.enter_context(patch)
        yield


def _call(function: Any, *args: Any, **kwargs: Any) -> Any:
    return _rewritten(function.fn)(*args, **kwargs)


@functools.lru_cache(maxsize=1024)
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.FunctionRewriter(function).rewrite_ast()


def _numbers(handle: Any) -> np.ndarray:
    if handle.dtype.scalar.name not in _RAW:
        return handle.data
    return torch.tensor(handle.data).view(_RAW[handle.dtype.scalar.name][0]).float().numpy()


def _cast(builder: Any, source: Any, target: Any, rounding: Any = None) -> Any:
    """The stock cast to bf16 truncates, and to FP8 loses a carry. A GPU rounds to nearest even."""
    kind = target.scalar
    if kind.name not in _RAW:
        return TensorHandle(_numbers(source).astype(interpreter._get_np_dtype(kind)), kind)
    dtype, bits = _RAW[kind.name]
    return TensorHandle(torch.from_numpy(_numbers(source).astype(np.float32)).to(dtype).view(bits).numpy(), kind)


def _dot(builder: Any, a: Any, b: Any, sums: Any, *precision: Any) -> Any:
    """float64 holds an int32 sum exactly, and NumPy multiplies it much faster than integers."""
    left, right = (torch.from_numpy(_numbers(side).astype(np.float64)) for side in (a, b))
    return TensorHandle(((left @ right).numpy() + sums.data).astype(sums.data.dtype), sums.dtype.scalar)


def _widening(binary_op: Callable[..., Any]) -> Callable[..., Any]:
    def apply(builder: Any, a: Any, b: Any, op: Any) -> Any:
        if a.dtype.scalar != tl.bfloat16:
            return binary_op(builder, a, b, op)
        result = binary_op(builder, _cast(builder, a, tl.float32), _cast(builder, b, tl.float32), op)
        return result if result.data.dtype == bool else _cast(builder, result, tl.bfloat16)

    return apply


def _checked(access: Callable[..., Any], spans: Sequence[tuple[int, int]], kind: str, mask_at: int) -> Any:
    """The interpreter follows raw pointers, so a wrong mask would otherwise corrupt this process."""

    def apply(builder: Any, pointers: Any, *rest: Any, **named: Any) -> Any:
        # The interpreter gives a comparison of scalars the type of its operands, and then refuses it as a mask.
        mask = TensorHandle(np.broadcast_to(rest[mask_at].data, pointers.data.shape).astype(bool), tl.int1)
        used = pointers.data[mask.data]
        if used.size and not any(start <= used.min() and used.max() < start + size for start, size in spans):
            raise IndexError(f"A kernel's {kind} is out of bounds")
        return access(builder, pointers, *rest[:mask_at], mask, *rest[mask_at + 1 :], **named)

    return apply


def _tensor(data: np.ndarray, kind: Any) -> Any:
    shape = tl.block_type(kind, list(data.shape)) if data.ndim else kind
    return tl.tensor(TensorHandle(np.atleast_1d(data), kind), shape)


def _elementwise(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def apply(*args: Any) -> Any:
        operands = [interpreter.interpreter_semantic.to_tensor(arg) for arg in args]
        result = function(*(torch.tensor(operand.handle.data) for operand in operands)).numpy()
        is_block = any(operand.type.is_block() for operand in operands)
        return _tensor(result if is_block else result.reshape(()), tl.int1 if result.dtype == bool else args[0].dtype)

    return apply


def _flip(values: Any, axis: int) -> Any:
    return _tensor(np.flip(values.handle.data, axis).copy(), values.dtype)


def _assembly(code: str, constraints: str, operands: Sequence[Any], *settings: Any) -> Any:
    """Of all PTX, only dp4a: it adds the products of two words' signed bytes to a third."""
    if code != "dp4a.s32.s32 $0, $1, $2, $3;":
        raise NotImplementedError(f"The interpreter does not know {code!r}")
    left, right, sums = (operand.handle.data for operand in operands)
    left, right = (np.ascontiguousarray(words).view(np.int8).reshape(*sums.shape, 4) for words in (left, right))
    return _tensor(sums + (left.astype(np.int32) * right).sum(-1, dtype=np.int32), tl.int32)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda values, axis: _tensor(np.asarray(function(values.handle.data, axis=axis)), values.dtype)
