"""ONNX Runtime and OpenVINO, from one ONNX export."""

import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.peers.cases import Job


def _exported(job: Job, folder: Path) -> Path:
    if not (path := folder / "float.onnx").exists():
        torch.onnx.export(job.model, (job.x,), path, input_names=["x"], external_data=False, verbose=False)
    return path


def session(model: Path | bytes, threads: int) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Between runs, the cores are a rival's.
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def onnx_runtime_fp32(job: Job, folder: Path, threads: int) -> Callable[[], Any]:
    run, inputs = session(_exported(job, folder), threads).run, {"x": job.x.numpy()}
    return lambda: run(None, inputs)[0]


def onnx_runtime(job: Job, folder: Path, threads: int) -> Callable[[], Any]:
    """As its manual advises: static scales for convolutions, and for transformers its optimizer and dynamic ones."""
    if not (path := folder / "int8.onnx").exists() and job.case.kind == "classify":
        from onnxruntime.quantization import QuantType, quantize_static

        batches = iter([{"x": job.x.numpy()}])
        reader = types.SimpleNamespace(get_next=lambda: next(batches, None))
        quantize_static(_exported(job, folder), path, reader, per_channel=True, activation_type=QuantType.QUInt8)
    if not path.exists():
        import onnx
        from onnxruntime.quantization import quantize_dynamic
        from onnxruntime.transformers.optimizer import optimize_model

        config = job.model.inner.config
        sizes = (config.num_attention_heads, config.hidden_size)
        fused = optimize_model(str(_exported(job, folder)), config.model_type, *sizes, opt_level=0).model
        if all(opset.domain != "com.microsoft" for opset in fused.opset_import):
            fused.opset_import.add(domain="com.microsoft", version=1)
        layers = ["MatMul", "Gemm", "Attention"]
        defaults = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(fused, path, layers, per_channel=True, extra_options=defaults)
    run, inputs = session(path, threads).run, {"x": job.x.numpy()}
    return lambda: run(None, inputs)[0]


def openvino(job: Job, folder: Path, threads: int) -> Callable[[], Any]:
    """NNCF, whose preset for transformers includes SmoothQuant. It calibrates on the batch that it is judged on."""
    import openvino as ov

    x = job.x.numpy()
    if not (path := folder / "int8.xml").exists():
        import nncf

        floats = ov.Core().read_model(_exported(job, folder))
        preset = nncf.ModelType.TRANSFORMER if job.case.kind == "encode" else None
        model = nncf.quantize(floats, nncf.Dataset([x]), subset_size=1, model_type=preset)
        ov.save_model(model, path, compress_to_fp16=False)
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    request = ov.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda: request.infer([x], share_inputs=True, share_outputs=True)[0]
