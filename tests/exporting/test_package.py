"""Real packages. Each takes half a minute to build, so the tests share them."""

import copy
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import blocks
import pytest
import torch
from harness import Definition, assert_same_state, error
from offloads import offloaded_copy
from torch import nn
from torch.export import Dim
from torch.testing import FileCheck

from quantpass import Recipe, calibrate, errors, export, quantize_, quantize_program
from quantpass.exporting import guards
from quantpass.tools.export import run_in_new_process

SHAPES = (({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},),)
IS_X86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def language_model():
    layers = {"words": nn.Embedding(30_000, 256), "mlp": blocks.llama_mlp(256), "head": nn.Linear(256, 30_000, False)}
    layers["head"].weight = layers["words"].weight
    return blocks.Layers(lambda m, ids: m.head(m.mlp(m.words(ids))), **layers)


def member(path, ending):
    with zipfile.ZipFile(path) as archive:
        return archive.read(next(name for name in archive.namelist() if name.endswith(ending)))


def check_package(path, model, stored, device):
    """Its size, its record, its kernel sequence, and its results where quantpass cannot be imported."""
    assert path.stat().st_size < 0.33 * sum(weight.nbytes for weight in model.parameters())
    record = json.loads(member(path, "wrapper_metadata.json"))
    assert Recipe(**json.loads(record["quantpass.recipe"])) == Recipe(smooth=0.5)
    assert re.fullmatch(r"\d+\.\d+.*|unknown", record["quantpass.version"])
    body = member(path, "wrapper.cpp").decode().partition("AOTInductorModel::run_impl")[2]
    launches = "\n".join(re.findall(r"^\s*(?:call_)?((?:cpp|triton)_\w+)\(", body, re.MULTILINE))
    check = FileCheck().check("dequantize")
    for step in ["chain"] if device == "cpu" else ["_quantize_", "scaled_mm"] * 3:
        check = check.check(step)
    check.run(launches)
    assert launches.count("scaled_mm") == (0 if device == "cpu" else 3)
    FileCheck().check_not("proxy_executor_call").check_not("_mm_out(").check_not("PyObject").run(body)
    cases = [(torch.randint(30_000, shape, device=device),) for shape in [(1, 1), (1, 3), (3, 2), (5, 40)]]
    for case, result in zip(cases, run_in_new_process(path, cases), strict=True):
        assert error(result, Definition(stored)(*case)) < 2e-3
    return record


@pytest.mark.real_sizes
def test_a_package_for_an_older_cpu_runs_without_quantpass_and_without_python(tmp_path):
    model, ids, target = language_model(), torch.randint(30_000, (3, 9)), "avx2" if IS_X86 else "portable"
    recipe, before = calibrate(model, [ids], Recipe(smooth=0.5)), copy.deepcopy(model)
    path = export(model, (ids,), tmp_path / "a.pt2", dynamic_shapes=SHAPES, recipe=recipe, cpu_target=target)
    assert_same_state(model, before)
    assert [file.name for file in tmp_path.iterdir()] == ["a.pt2"]
    record = check_package(path, model, stored := quantize_(before, recipe), "cpu")
    if IS_X86:
        assert record["quantpass.instruction_set"] == "x86-64-v3"
        (library := tmp_path / "model.so").write_bytes(member(path, ".so"))
        code = subprocess.check_output([shutil.which("objdump"), "-d", "--no-addresses", library], text=True)
        assert "vpmaddubsw" in code
        assert not re.search(r":?\t62 [0-9a-f]{2} [0-9a-f]{2} [0-9a-f]{2}.*\tv|vpdpbusd", code), (
            "an AVX-512 instruction"
        )

    source, tool = Path(__file__).parents[2] / "examples" / "cpp", (sys.executable, "-m", "cmake")
    subprocess.run([*tool, "-S", source, "-B", tmp_path, f"-DTORCH_ROOT={Path(torch.__file__).parent}"], check=True)
    subprocess.run([*tool, "--build", tmp_path], check=True)
    lines = subprocess.check_output([tmp_path / "run_package", path, "7", "1234", "99"], text=True).splitlines()
    expected = Definition(stored)(torch.tensor([[7, 1234, 99]]))[0, -1]
    assert lines[:2] == [f"built for: {record['quantpass.instruction_set']}", f"index: {expected.argmax()}"]
    assert float(lines[2].split()[1]) == pytest.approx(expected.max().item(), rel=2e-3)


def test_a_package_checks_its_inputs_and_its_processor(tmp_path):
    def forward(m, ids, x):
        return m.layer(m.table(ids) + m.places(torch.arange(ids.shape[1])) + x)

    members = {"table": nn.Embedding(100, 64), "places": nn.Embedding(20, 64), "layer": nn.Linear(64, 64)}
    model, ids, x = blocks.Layers(forward, **members), torch.randint(100, (4, 16)), torch.randn(4, 16, 64)
    shapes = (({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},) * 2,)
    path = export(model, (ids[:, ::2], x[:, ::2]), tmp_path / "a.pt2", dynamic_shapes=shapes)
    run = torch._inductor.aoti_load_package(path)
    for inputs in [
        (ids, x),
        (ids[:, :8], x[:, :8]),
        (ids[:1].int(), x[:1]),
        (ids[:1].expand(4, -1), x.mT.contiguous().mT),
    ]:
        assert error(run(*inputs), model(*inputs)) < 0.02
    too_long = ids.repeat(1, 2), x.repeat(1, 2, 1)
    for inputs in [
        (ids, x.double()),
        (ids.float(), x),
        (ids, x[:3]),
        (ids, x[..., :60]),
        (ids[0], x),
        (ids + 100, x),
        (-ids, x),
        too_long,
    ]:
        with pytest.raises(RuntimeError):
            run(*inputs)
    assert error(run(ids, x), model(ids, x)) < 0.02

    needs = run.get_metadata()["quantpass.instruction_set"].split()
    flags = Path("/proc/cpuinfo").read_text().split()
    assert all((name in needs) == (name in flags) for name in ("avx2", "avx512_vnni"))
    if "avx2" in needs and shutil.which("qemu-x86_64"):
        (library := tmp_path / "model.so").write_bytes(member(path, ".so"))
        libraries = [Path(torch.__file__).parent / "lib" / "libtorch_global_deps.so", library]
        program = f"import ctypes; [ctypes.CDLL(name, ctypes.RTLD_GLOBAL) for name in {list(map(str, libraries))}]"
        environment = os.environ | {"LD_LIBRARY_PATH": str(Path(torch.__file__).parent / "lib")}
        old = subprocess.run(
            ["qemu-x86_64", "-cpu", "Nehalem", os.path.realpath(sys.executable), "-c", program],
            capture_output=True,
            text=True,
            env=environment,
        )
        assert old.returncode == 1
        assert "CPU ISA level is lower than required" in old.stderr


@pytest.mark.slow
@pytest.mark.skipif(not IS_X86, reason="it names an x86 extension")
def test_a_package_names_an_extension_that_the_processor_lacks(monkeypatch, tmp_path, capfd):
    monkeypatch.setitem(guards.EXTENSIONS, "imagined", ("__SSE2__", 1, 0, 2, 16))  # That bit is reserved.
    path = export(nn.Linear(64, 64), (torch.randn(2, 64),), tmp_path / "a.pt2", cpu_target="portable")
    with pytest.raises(RuntimeError) as caught:
        torch._inductor.aoti_load_package(path)
    assert "this processor lacks: imagined" in f"{caught.value}{capfd.readouterr().err}"


@pytest.mark.gpu
def test_a_cuda_package(tmp_path):
    model, ids = language_model().cuda(), torch.randint(30_000, (3, 9), device="cuda")
    recipe = calibrate(model, [ids], Recipe(smooth=0.5))
    path = export(model, (ids,), tmp_path / "a.pt2", dynamic_shapes=SHAPES, recipe=recipe)
    record = check_package(path, model, quantize_(copy.deepcopy(model), recipe), "cuda")
    assert record["quantpass.instruction_set"].startswith("sm_")
    assert len(json.loads(record["quantpass.kernels"])) == 6


def test_a_program_that_the_user_builds_serves_a_batch_of_one(tmp_path):
    # Tracing takes the batch to be 2 or more, and so the rows to be 6 or more, where the kernel changes.
    model, x = blocks.gelu_block(64), torch.randn(2, 3, 64)
    program = quantize_program(torch.export.export(model, (x,), dynamic_shapes=(({0: Dim.DYNAMIC},),)))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "a.pt2"))
    for x in (torch.randn(1, 3, 64), torch.randn(7, 3, 64)):
        assert error(torch._inductor.aoti_load_package(path)(x), Definition(model)(x)) < 5e-4


def int8_weights(monkeypatch, tmp_path, model, x):
    """The layers that a package of this model would hold in int8."""

    def record(program, batch, recipe, target, path, names):
        found.extend(name.split(".param")[0] for name, t in program.state_dict.items() if t.dtype == torch.int8)
        assert error(program.module()(x), model(x)) < 0.03
        path.touch()

    found = []
    monkeypatch.setattr("quantpass.exporting.package._compile", record)
    export(model, (x,), tmp_path / "a.pt2")
    return found


def test_what_quantize_decided_stands_inside_a_wrapper(monkeypatch, tmp_path):
    inner = quantize_(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), Recipe(rotate=False, skip="1"))
    model, x = nn.Sequential(inner, nn.Linear(64, 64)), torch.randn(4, 64)
    assert int8_weights(monkeypatch, tmp_path, model, x) == ["0.0", "1"]
    assert "1.weight" in quantize_program(torch.export.export(inner, (x,))).state_dict


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_branches_and_computed_weights_stay_float(monkeypatch, tmp_path):
    def forward(m, x):
        return m.normed(torch.cond(x.sum() > 0, m.inside, torch.sin, (m.plain(x),)))

    with torch.enable_grad():
        normed = nn.utils.weight_norm(nn.Linear(64, 64))
    model = blocks.Layers(forward, plain=nn.Linear(64, 64), inside=nn.Linear(64, 64), normed=normed)
    assert int8_weights(monkeypatch, tmp_path, model, torch.rand(4, 64)) == ["plain"]


def test_a_layer_that_a_closure_calls(monkeypatch, tmp_path):
    model = blocks.Layers(lambda m, x: model.layer(x), layer=nn.Linear(64, 64))
    assert int8_weights(monkeypatch, tmp_path, model, torch.rand(4, 64)) == ["layer"]


def test_a_model_that_cannot_be_copied(monkeypatch, tmp_path):
    (model := nn.Sequential(nn.Linear(64, 64))).lock = threading.Lock()
    assert int8_weights(monkeypatch, tmp_path, model, torch.rand(4, 64)) == ["0"]


def test_the_models_own_parametrization_in_bf16(monkeypatch, tmp_path):
    model = nn.Sequential(nn.Linear(64, 64), nn.utils.parametrizations.weight_norm(nn.Linear(64, 64), dim=None))
    assert int8_weights(monkeypatch, tmp_path, model.bfloat16(), torch.rand(4, 64).bfloat16()) == ["0"]


def test_a_failed_export_says_why_and_leaves_the_old_file(monkeypatch, tmp_path):
    def crash(program, package_path, **settings):
        Path(package_path).write_text("half")
        raise OSError("No space left on device")

    branching = blocks.Layers(lambda m, x: m.layer(x) if x.sum() > 0 else x, layer=nn.Linear(64, 64))
    with zipfile.ZipFile(path := tmp_path / "a.pt2", "w") as archive:
        archive.writestr("metadata.json", '{"quantpass.version": "old"}')
    old = path.read_bytes()
    model, x = blocks.gelu_block(64), torch.randn(2, 64)
    monkeypatch.setattr(torch._inductor, "aoti_compile_and_package", crash)
    for kind, match, call in [
        (errors.ExportError, r"(?s)data-dependent.*Things to try.*torch\.cond", lambda: export(branching, (x,), path)),
        (errors.ExportError, r"(?s)cannot build.*No space left", lambda: export(model, (x,), path)),
        (errors.ExportError, "is offloaded.*before offload", lambda: export(offloaded_copy(model), (x,), path)),
        (errors.OptionError, "ends in .pt2", lambda: export(model, (x,), tmp_path / "a.so")),
        (errors.OptionError, "Use one of native", lambda: export(model, (x,), path, cpu_target="sse")),
    ]:
        with pytest.raises(kind, match=match):
            call()
    assert [(file, file.read_bytes()) for file in tmp_path.iterdir()] == [(path, old)]
    torch.export.save(torch.export.export(model, (x,)), path)
    with pytest.raises(errors.ExportError, match="did not write"):
        export(model, (x,), path)
