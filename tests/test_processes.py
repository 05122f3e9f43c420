"""The main job, in each kind of process that users have."""

import errno
import os
import shutil
import subprocess
import sys

import pytest
import torch
from grids import slow
from torch import nn

import quantpass as qp
from quantpass.core import compat, cpp, kernel_cache, processor

# It runs a stored layer, and then a compiled block with a gate and wide heads, whose scratch memory is the largest.
JOB = """
import copy, threading, torch, torch.nn.functional as F, quantpass as qp
torch.manual_seed(0)
torch.set_grad_enabled(False)
first, second, x = torch.nn.Linear(256, 256), torch.nn.Linear(256, 256), torch.randn(1, 1, 70, 256)

def block(x):
    h = F.silu(first(x)) * second(x)
    return F.scaled_dot_product_attention(h, x, x)

def check(run, expected):
    results = [run(x)]
    threading.stack_size(128 << 10)
    thread = threading.Thread(target=torch.no_grad()(lambda: results.append(run(x))))
    thread.start(), thread.join(), threading.stack_size(0)
    assert torch.equal(*results) and 1e-4 < (results[0] - expected).norm() / expected.norm() < 0.03

check(qp.quantize_(copy.deepcopy(first)), first(x))
check(torch.compile(block, backend=qp.int8_backend), block(x))
"""


def run_job(cache, start="", **settings):
    settings = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(cache), "OMP_STACKSIZE": "128K"} | settings
    result = subprocess.run([sys.executable, "-c", start + JOB], env=settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


def test_one_core_small_stacks_and_then_a_damaged_cache(tmp_path):
    run_job(tmp_path, "import os; os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})")
    libraries = [path for path in tmp_path.rglob("*.so") if not path.is_symlink()]
    assert len(libraries) >= 2
    for number, path in enumerate(libraries):
        os.truncate(path, path.stat().st_size // 2 * (number % 2))
    run_job(tmp_path, TORCHINDUCTOR_COMPILE_THREADS="1")


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")
def test_clang(tmp_path):
    run_job(tmp_path, CXX="clang++")
    assert all(b"clang version" in path.read_bytes() for path in (tmp_path / "quantpass").glob("*.so"))


def test_a_library_is_whole_only_as_it_was_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(compat, "cache_folder", lambda: tmp_path / "cache")
    (built := tmp_path / "a.so").write_bytes(bytes(range(200)))
    kernel_cache.keep(built, [link := tmp_path / "cache" / "b.so"])
    assert kernel_cache.is_whole(link)
    kept = link.read_bytes()
    for damaged in (b"", kept[:-1], kept[:100] + bytes(len(kept) - 100), b"x" + kept[1:]):
        link.write_bytes(damaged)
        assert not kernel_cache.is_whole(link)
    link.resolve().unlink()
    assert not kernel_cache.is_whole(link)


@pytest.mark.parametrize("number", [slow(errno.ENOSPC, unless=True, id="full"), slow(errno.EROFS, id="read-only")])
def test_a_cache_folder_that_takes_no_writes(tmp_path, monkeypatch, number):
    def refuse(*args):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(compat, "cache_folder", lambda: tmp_path / "quantpass")
    layer, x = nn.Linear(64, 64), torch.randn(8, 64)
    with monkeypatch.context() as patch:
        patch.setattr("quantpass.core.files._flush", refuse)
        with pytest.warns(UserWarning, match="each process builds them again"):
            assert cpp.load_library('extern "C" int seven() { return 7; }').seven() == 7
        with pytest.raises(qp.errors.CacheError, match=f"{os.strerror(number)}.*TORCHINDUCTOR_CACHE_DIR"):
            qp.compile(nn.Sequential(layer, nn.ReLU()))(x)
    assert not list(tmp_path.rglob("*.so")), "nothing half written is left"
    assert (qp.compile(nn.Sequential(layer, nn.ReLU()))(x) - layer(x).relu()).abs().max() < 0.05


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/pod/job", {"pod/job/cpu.max": "max 100000", "pod/cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("4:cpu,cpuacct:/host/job", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("4:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
    ids=["a parent's", "half a core", "none", "version 1", "none in version 1"],
)
def test_a_cpu_quota_limits_the_cores(tmp_path, monkeypatch, own, files, cores):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(64)))
    monkeypatch.setattr(processor, "_CGROUPS", tmp_path)
    monkeypatch.setattr(processor, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(processor, "_quota", processor._quota.__wrapped__)
    assert processor.usable_cores() == cores
