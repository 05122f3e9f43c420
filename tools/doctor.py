"""`quantpass doctor`: what is installed, which kernels will run, and whether they work."""

import ctypes
import platform
import subprocess
import sys
import time
from importlib import metadata
from typing import Any

import torch
from tabulate import tabulate
from torch import nn

from quantpass import Backend, Recipe
from quantpass.core import cpp, formats, processor
from quantpass.errors import QuantpassError
from quantpass.tools.evaluate import OutputError

_PACKAGES = ("quantpass", "torch", "triton", "safetensors", "transformers", "diffusers")
# What the self-test's layer must reach. It gets about 10 dB more.
_LEAST_SQNR = {"int8": 30, "fp8": 20}


def doctor() -> dict[str, Any]:
    from quantpass.lowering import DEVICES

    found: dict[str, Any] = {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}}
    found["processor"] = f"{platform.machine()}, {torch.get_num_threads()} thread(s)"
    if (cores := processor.usable_cores()) < torch.get_num_threads():
        found["processor"] += f", but this process has {cores} core(s): set OMP_NUM_THREADS={cores}"
    found["gpu"] = "none that torch can use"
    faults: list[str] = []
    for device in _devices():
        print(f"Building and testing the kernels for {device}", file=sys.stderr)
        try:
            DEVICES[device.type].check(device)
            found |= _card(device, faults) if device.type == "cuda" else _processor()
            for dtype, least in _LEAST_SQNR.items():
                found[f"{dtype} on {device}"] = f"{(sqnr := _self_test(device, dtype)):.1f} dB"
                faults += [] if sqnr >= least else [f"{dtype} on {device} is below {least} dB. Please report this."]
        except Exception as error:  # Whatever goes wrong here is the finding.
            cause = getattr(error, "inner_exception", error)
            faults.append(str(cause) if isinstance(cause, QuantpassError) else f"{type(cause).__name__}: {cause}")
    return found | {"faults": faults}


def format_doctor(result: dict[str, Any]) -> str:
    table = tabulate([pair for pair in result.items() if pair[0] != "faults"], tablefmt="plain", disable_numparse=True)
    return "\n".join([table, "", *(result["faults"] or ["Everything works."])])


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _devices() -> list[torch.device]:
    return [
        torch.device("cpu"),
        *([torch.device("cuda", torch.cuda.current_device())] if torch.cuda.is_available() else []),
    ]


def _card(device: torch.device, faults: list[str]) -> dict[str, str]:
    """Checks every kernel that the card could choose, and adds those that fail to `faults`."""
    from quantpass.lowering.triton.cards import card
    from quantpass.lowering.triton.choosing.chooser import check_every_candidate
    from quantpass.lowering.triton.choosing.doctor_sites import sites_for_every_kernel

    gpu, start, sites = card(device), time.monotonic(), sites_for_every_kernel(device)
    faults += (failures := check_every_candidate(sites))
    count = sum(len(site.candidates()) for site in sites)
    route = "Triton and the vendor's" if gpu.architecture else "the vendor's"
    found = {
        "gpu": str(gpu),
        "gpu kernels": f"{route}, with FP8 {'on tensor cores' if formats.FP8 in gpu.formats else 'weight-only'}",
        "gpu check": f"{count - len(failures)} of {count} kernels passed, in {time.monotonic() - start:.0f} s",
    }
    return found | ({"gpu note": advice} if (advice := gpu.advice(formats.INT8)) else {})


def _processor() -> dict[str, str]:
    from torch._inductor import cpp_builder

    from quantpass.lowering import cpu

    version = subprocess.run([cpp_builder.get_cpp_compiler(), "--version"], capture_output=True, text=True).stdout
    chosen = cpp.load_library(f'{cpp.headers(cpp.GEMM)}\nextern "C" const char* chosen() {{ return QP_ISA; }}').chosen
    chosen.restype = ctypes.c_char_p
    name = chosen().decode()
    return {
        "compiler": version.partition("\n")[0],
        "cpu kernels": name + ", which is slower than float" * (name == "portable"),
        "fp32 attention": "ours" if cpu.has_attention() else "torch's",
    }


@torch.no_grad()
def _self_test(device: torch.device, dtype: str) -> float:
    torch.manual_seed(0)
    layer, error = nn.Linear(200, 100, device=device), OutputError()
    compiled = torch.compile(layer, backend=Backend(Recipe(dtype)), dynamic=True, options={"autotune": False})
    for rows in (3, 70):
        error.add(layer(x := torch.randn(rows, 200, device=device)), compiled(x))
    return error.sqnr
