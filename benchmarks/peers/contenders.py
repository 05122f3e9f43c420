"""Each way to run a job, with its best ordinary settings. `folder` keeps converted models between runs."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.idle_tiles import without_multiplies
from benchmarks.peers import llama_cpp, onnx_runtimes
from benchmarks.peers.cases import CONVOLVING, ONE_CALL, PRETRAINED, Job
from quantpass import Backend, Recipe, calibrate, compile, int8_backend, quantize_

BASELINE, OURS, IN_PLACE = "torch.compile", "quantpass", "quantpass.compile"
PEERS = ("ONNX Runtime", "OpenVINO", "torchao", "llama.cpp")
_compile = functools.partial(torch.compile, dynamic=False)


class Contender(NamedTuple):
    prepare: Callable[[Job, Path, int], Callable[[], Any]]  # also takes the folder and the threads
    needs: tuple[str, ...] = ()
    kinds: tuple[str, ...] = (*ONE_CALL, "prefill", "decode", "generate")
    is_bf16: bool = False


def _float(dtype: torch.dtype, compiler: Callable[[Any], Any], job: Job, *settings: Any) -> Callable[[], Any]:
    job.model.to(dtype)
    job.x = job.x.to(dtype) if job.x.is_floating_point() else job.x
    if job.case.kind in CONVOLVING and job.x.dim() == 4:
        job.model.to(memory_format=torch.channels_last)
        job.x = job.x.contiguous(memory_format=torch.channels_last)
    run = job.under(compiler)
    return run if job.case.kind == "generate" else lambda: run().float()


def _ours(job: Job, *settings: Any) -> Callable[[], Any]:
    return job.under(functools.partial(_compile, backend=int8_backend))


def _without_multiplies(job: Job, *settings: Any) -> Callable[[], Any]:
    with without_multiplies():
        (run := _ours(job))()
    return run


def _stored(job: Job, *settings: Any) -> Callable[[], Any]:
    quantize_(job.model)
    return _ours(job)


def _in_place(job: Job, *settings: Any) -> Callable[[], Any]:
    compile(job.model)
    return job.under(lambda model: model, is_static=False)


def _stored_in_place(job: Job, *settings: Any) -> Callable[[], Any]:
    quantize_(job.model)
    return _in_place(job)


def _static(job: Job, *settings: Any) -> Callable[[], Any]:
    """Like OpenVINO, it is calibrated on the batch that it is judged on."""
    recipe = calibrate(job.model, [job.x], Recipe(activations="static"))
    return job.under(functools.partial(_compile, backend=Backend(recipe)))


def _frozen(dtype: torch.dtype, job: Job, *settings: Any) -> Callable[[], Any]:
    """Freezing folds the batch norms, and packs the filters for oneDNN."""
    with torch._inductor.config.patch(freezing=True):
        (run := _float(dtype, _compile, job))()
    return run


def _torchao(job: Job, *settings: Any) -> Callable[[], Any]:
    from torchao import quantization as ao

    ao.quantize_(job.model, ao.Int8DynamicActivationInt8WeightConfig())
    return job.under(_compile)


CONTENDERS = {
    BASELINE: Contender(lambda job, *settings: job.under(_compile)),
    OURS: Contender(_ours),
    "quantpass, stored": Contender(_stored),
    IN_PLACE: Contender(_in_place),
    "quantpass.compile, stored": Contender(_stored_in_place),
    "quantpass, static": Contender(_static, kinds=("classify",)),
    "quantpass, uncompiled": Contender(lambda job, *settings: job.under(quantize_), kinds=CONVOLVING),
    "eager": Contender(lambda job, *settings: job.under(lambda model: model, False), kinds=(*CONVOLVING, "generate")),
    "quantpass, no multiplies": Contender(_without_multiplies, kinds=("encode",)),
    "torch.compile, frozen": Contender(functools.partial(_frozen, torch.float32), kinds=CONVOLVING),
    "torch.compile, bf16, frozen": Contender(functools.partial(_frozen, torch.bfloat16), (), CONVOLVING, is_bf16=True),
    "torch.compile, bf16": Contender(functools.partial(_float, torch.bfloat16, _compile), is_bf16=True),
    "eager, bf16": Contender(
        functools.partial(_float, torch.bfloat16, lambda model: model), (), ("prefill", *CONVOLVING), is_bf16=True
    ),
    "ONNX Runtime, fp32": Contender(onnx_runtimes.onnx_runtime_fp32, ("onnxruntime", "onnxscript"), PRETRAINED),
    "ONNX Runtime": Contender(onnx_runtimes.onnx_runtime, ("onnxruntime", "onnxscript"), PRETRAINED),
    "OpenVINO": Contender(onnx_runtimes.openvino, ("openvino", "nncf", "onnxscript"), PRETRAINED),
    "torchao": Contender(_torchao, ("torchao",), ("encode", "prefill", "decode")),
    "llama.cpp": Contender(llama_cpp.prepare, ("llama_cpp", "gguf"), ("prefill", "decode", "generate")),
}
