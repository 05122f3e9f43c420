"""The chooser, on a stand-in card whose trials run in the interpreter under a stand-in clock."""

import contextlib
import warnings
from unittest import mock

import blocks
import cards
import pytest
import torch
import torch.nn.functional as F
from grids import slow
from harness import Definition, by_gemms, dynamic, error
from torch import nn

from quantpass import Recipe, errors, explain, int8_backend
from quantpass.compiler import pipeline, tracing
from quantpass.core import compat
from quantpass.lowering import triton
from quantpass.lowering.triton.cards import working_on
from quantpass.lowering.triton.choosing import chooser, doctor_sites, records, sites, trials
from quantpass.lowering.triton.choosing.samples import Samples
from quantpass.runtime import ops
from quantpass.testing import emit, stand_in
from quantpass.tools import doctor

# The interpreter's libraries count as slow, unless a test says otherwise.
TIMES = {"paired": 3.0, "paired-tma": 2.0, "single-tma": 1.0, "vendor": 4.0}


def name_of(wrapper):
    if "_int_mm" in wrapper or "extern_kernels.mm" in wrapper or "extern_kernels._scaled_mm" in wrapper:
        return "vendor"
    return ("single" if "num_warps=8" in wrapper else "paired") + "-tma" * ("make_tensor_descriptor" in wrapper)


class Clock:
    def __init__(self):
        self.times, self.timed = dict(TIMES), []

    def __call__(self, wrapper):
        self.timed.append(wrapper)
        return self.times.get(name_of(wrapper), 5.0)


@pytest.fixture(autouse=True)
def clock(monkeypatch, tmp_path):
    cards.shrink(monkeypatch)
    cards.run_trials(monkeypatch, clock := Clock())
    monkeypatch.setattr(records, "compat", mock.Mock(wraps=compat, cache_folder=lambda: tmp_path / "quantpass"))
    chooser._warn_once.cache_clear()
    return clock


@pytest.fixture
def built(monkeypatch):
    """The candidates that trials have built."""
    names, generate = [], trials.generate
    monkeypatch.setattr(trials, "generate", lambda site, name: names.append(name) or generate(site, name))
    return names


def gemm_kernel(model=None, x=None, **settings):
    """What a layer with large tiles ends on, once its answer has been checked."""
    model, x = model or blocks.gelu_block(128), torch.randn(130, 128) if x is None else x
    program = emit(model, x, target="sm_90", **settings)
    assert error(program.run(x), Definition(model, settings.get("recipe"))(x)) < 5e-4
    return name_of(program.source)


def test_the_fastest_wins_and_is_timed_with_its_epilogue(clock):
    state = torch.get_rng_state()
    with torch.random.fork_rng():
        model, x = blocks.gelu_block(128), torch.randn(130, 128)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert gemm_kernel(model, x) == "single-tma"
    assert sorted(map(name_of, clock.timed)) == sorted(TIMES)
    assert all("libdevice.erf" in wrapper for wrapper in clock.timed)
    assert torch.equal(torch.get_rng_state(), state)


def test_the_vendor_route_can_win(clock):
    clock.times["vendor"] = 0.5
    assert gemm_kernel() == "vendor"


def test_a_wrong_a_raising_and_a_slow_candidate_each_lose(monkeypatch, clock):
    """The fastest loses its last step along K, the next cannot launch, and the vendor's is slow."""
    wrong = "{% if BN == 256 %}\n            sums0 += 1\n    {% endif %}\n    {# A large tile's accumulators"
    raising = "x = x_blocks.load([top.to(tl.int32), k]){{ ' + missing' if BN == 128 }}"
    edits = (
        ("gemm", "{# A large tile's accumulators", wrong),
        ("gemm", "x = x_blocks.load([top.to(tl.int32), k])", raising),
    )
    cards.edit_templates(monkeypatch, *edits)
    with pytest.warns(UserWarning, match="dropped") as caught:
        assert gemm_kernel() == "paired"
    raised, differed = sorted(str(warning.message) for warning in caught if "dropped" in str(warning.message))
    assert "sm_90-paired-tma for GEMM 128 x 128 on int8, with an epilogue, 130 rows on a stand-in card" in raised
    assert f"torch {torch.__version__}, triton 3." in raised
    assert "NameError" in raised
    # A sum that is off by one is lost in the rounding of a real output. The bare product shows it.
    assert "sm_90-single-tma" in differed
    assert "at 130 rows" in differed
    assert "differ from the definition" in differed


@pytest.mark.parametrize(
    "condition", ["SPLIT > 1", slow("SPLIT == 1 and BM == 64"), "BM == 128"], ids=["skinny", "medium", "large"]
)
def test_each_form_of_a_dynamic_kernel_is_checked_at_its_last_row(monkeypatch, condition):
    monkeypatch.setenv("QUANTPASS_AUTOTUNE", "0")
    monkeypatch.setattr(sites.Site, "candidates", lambda site, all=sites.Site.candidates: [all(site)[0], "vendor"])
    loses_a_row = f"m = tl.minimum(rows, M - {{{{ 2 if {condition} else 1 }}}})"
    cards.edit_templates(monkeypatch, ("gemm", "m = tl.minimum(rows, M - 1)", loses_a_row))
    with pytest.warns(UserWarning, match="dropped the kernel sm_90-paired, and uses vendor"):
        assert gemm_kernel(nn.Linear(64, 16), dynamic(torch.randn(9, 64))) == "vendor"


def test_each_form_of_a_dynamic_kernel_is_timed(monkeypatch, clock):
    monkeypatch.setattr(sites.Site, "candidates", lambda site, all=sites.Site.candidates: [all(site)[0], "vendor"])
    times = iter([1.0, 1.0, 8.0, 4.0, 4.0, 4.0])  # It loses on large tiles, and gains more on the others.
    cards.run_trials(monkeypatch, lambda wrapper: next(times))
    program = emit(nn.Linear(64, 16), dynamic(torch.randn(9, 64)), target="sm_90")
    assert program.choices[1].endswith("sm_90-paired (1000/1000/8000 us), over vendor (4000/4000/4000 us)")


def test_with_every_template_failing_the_vendor_route_is_right(monkeypatch):
    edits = ("product", "* column_scales", "* column_scales * 2"), ("quantize", "v *= 0.125", "v *= missing")
    cards.edit_templates(monkeypatch, *edits)
    model, x = blocks.llama_mlp(64, 72, bias=True), torch.randn(5, 64)
    with pytest.warns(UserWarning, match="dropped the kernel .*, and uses vendor"):
        program = emit(model, x, target="sm_90")
    assert "triton_tem" not in program.source
    assert error(program.run(x), Definition(model)(x)) < 5e-4


def test_when_even_the_vendor_is_wrong_nothing_runs(monkeypatch, tmp_path):
    cards.force(monkeypatch, "vendor")
    monkeypatch.setattr("quantpass.testing.libraries._multiply", lambda left, right, out, *rest, **named: out.zero_())
    with pytest.raises(errors.UnsupportedDeviceError, match=r"No kernel gives the right answer.*plain torch\.compile"):
        emit(nn.Linear(64, 64), torch.randn(3, 64), target="sm_90")
    assert len(list(tmp_path.rglob("*.choice"))) == 1, "only the quantize kernel's choice is kept"


@pytest.mark.parametrize(
    ("recipe", "dtype"),
    [
        (Recipe("fp8"), torch.bfloat16),
        (Recipe(activations="float"), torch.float16),
        slow(Recipe("fp8", "float"), torch.bfloat16),
        slow(Recipe(activations="float"), torch.float32),
        slow(Recipe(activation_scale="tensor"), torch.bfloat16),
    ],
    ids=["fp8", "weight-only", "fp8 weight-only", "fp32 weight-only", "tensor scale"],
)
def test_no_right_kernel_is_dropped(recipe, dtype):
    def forward(m, x):
        h = m.norm(x)
        return h, m.head(F.hardshrink(m.gate(h)) * m.up(h))

    layers = {"gate": nn.Linear(70, 16), "up": nn.Linear(70, 16), "head": nn.Linear(16, 260)}
    model = blocks.Layers(forward, norm=blocks.trained(nn.LayerNorm(70)), **layers).to(dtype)
    program = emit(model, torch.randn(3, 70, dtype=dtype), target="sm_90", recipe=recipe)
    assert "dropped" not in str(program.choices)


def test_a_float_sum_outside_the_bound_is_dropped(monkeypatch):
    monkeypatch.setenv("QUANTPASS_AUTOTUNE", "0")
    cards.edit_templates(monkeypatch, ("gemm", "tl.range(0, K, {{ BK * SPLIT }}", "tl.range(128, K, {{ BK * SPLIT }}"))
    with pytest.warns(UserWarning, match="differ from the definition"):
        assert gemm_kernel(nn.Linear(8192, 16), torch.randn(17, 8192), recipe=Recipe("fp8")) == "vendor"


def test_experts_are_checked(monkeypatch):
    model = blocks.Layers(lambda m, x: torch.bmm(x, m.stack), stack=torch.randn(3, 64, 40))
    x = torch.randn(3, 5, 64)
    assert emit(model, x, target="sm_90").choices[0].endswith("sm_90-paired (3000 us), over vendor (3000 us)")
    monkeypatch.setattr(records, "source_digest", lambda: b"edited")
    cards.edit_templates(monkeypatch, ("gathering", "== turn,", "== turn + 1,"))
    with pytest.warns(UserWarning, match="3 experts of 40 x 64"):
        program = emit(model, x, target="sm_90")
    assert error(program.run(x), Definition(model)(x)) < 1e-6


def test_convolutions_are_checked(monkeypatch):
    layer, x = nn.Conv2d(64, 40, 3, padding=1), torch.randn(2, 64, 4, 5)
    assert "3 x 3 convolution 40 x 576" in emit(layer, x, target="sm_90").choices[-1]
    monkeypatch.setattr(records, "source_digest", lambda: b"edited")
    cards.edit_templates(monkeypatch, ("gathering", " >= 0) & (place", " >= 1) & (place"))
    with pytest.warns(UserWarning, match="dropped the kernel sm_90-paired, and uses vendor"):
        program = emit(layer, x, target="sm_90")
    assert error(program.run(x), by_gemms(layer)(x)) < 1e-6


def test_equal_layers_and_a_second_compilation_try_nothing_again(built, tmp_path, monkeypatch):
    model, x = nn.Sequential(*(blocks.gelu_block(128) for _ in range(3))), torch.randn(130, 128)
    assert gemm_kernel(model, x) == "single-tma"
    assert len(built) == 1 + 4 + 1  # The quantize kernel, each GEMM, and the winner's bare product.
    built.clear()
    assert gemm_kernel(model, x) == "single-tma"
    assert not built

    (file,) = (file for file in tmp_path.rglob("*.choice") if "single-tma" in file.read_text())
    (other,) = set(tmp_path.rglob("*.choice")) - {file}
    whole = file.read_bytes()
    renamed = whole.replace(b'"kernel": "sm_90-single-tma"', b'"kernel": "sm_90-paired"')
    assert renamed != whole
    with monkeypatch.context() as patch:
        patch.setattr(chooser, "_tune", mock.Mock(side_effect=LookupError("it chooses again")))
        for damaged in (b"", whole[:-9], b"\xff" + whole, renamed, other.read_bytes()):
            file.write_bytes(damaged)
            with pytest.raises(LookupError):
                emit(model[0], x, target="sm_90")
        file.write_bytes(whole)
        changes = [(records, "versions", lambda: "newer"), (stand_in, "CARDS", {"sm_90": stand_in.Card(90, 2, 2048)})]
        for change in changes:
            with mock.patch.object(*change), pytest.raises(LookupError):
                emit(model[0], x, target="sm_90")
        with pytest.raises(LookupError):
            emit(model[0], x[:129], target="sm_90")
    file.write_bytes(renamed)
    assert gemm_kernel(model[0], x) == "single-tma"
    assert file.read_bytes() == whole


@contextlib.contextmanager
def as_if_on_a_card(module):
    """Sends the graphs that `module.compile_graph` gets to the stand-in."""
    compile_graph = module.compile_graph

    def moved(graph, inputs, *rest, **named):
        with stand_in.on_gpu(graph, inputs, "sm_90") as fakes:
            return compile_graph(graph, fakes, *rest, **named)

    with mock.patch.object(module, "compile_graph", moved):
        yield


@pytest.mark.parametrize("switch", ["option", "environment", "deterministic"])
def test_without_tuning_the_first_is_still_checked(monkeypatch, clock, built, switch):
    from quantpass.compiler import backend

    monkeypatch.setenv("QUANTPASS_AUTOTUNE", "0" if switch == "environment" else "1")
    monkeypatch.setattr(backend, "lower", mock.Mock(side_effect=LookupError("no card can load it")))
    options = {"option": {"autotune": False}, "deterministic": {"deterministic": True}}.get(switch)
    with as_if_on_a_card(backend), pytest.raises(Exception, match="no card can load it"):
        torch.compile(nn.Linear(64, 64), backend=int8_backend, options=options)(torch.randn(3, 64))
    assert (clock.timed, built) == ([], ["sm_90-fused", "sm_90-paired"])


def test_a_mistyped_switch_is_refused(monkeypatch):
    monkeypatch.setenv("QUANTPASS_AUTOTUNE", "off")
    with pytest.raises(errors.OptionError, match="Set it to 0 or 1"):
        emit(nn.Linear(64, 64), torch.randn(3, 64), target="sm_90")


def test_an_op_that_no_pass_has_seen_is_checked_too(monkeypatch, built):
    """So come uncompiled stored weights, and programs that were saved on another card."""

    def product(codes, scales):
        return ops.scaled_mm(codes, scales, [codes], [scales], [None], torch.float32, "int8", kernel="sm_80-deep")

    monkeypatch.setattr(pipeline, "PASSES", ())
    inputs = torch.randint(-127, 128, (130, 64), dtype=torch.int8), torch.rand(130)
    program = emit(product, inputs, target="sm_90")
    assert (name_of(program.source), len(built)) == ("single-tma", 4)
    assert torch.equal(program.run(*inputs), product(*inputs))


def test_running_out_of_memory_is_not_a_kernels_fault(monkeypatch, tmp_path):
    monkeypatch.setattr(trials.Runner, "samples", mock.Mock(side_effect=torch.OutOfMemoryError("full")))
    with pytest.raises(torch.OutOfMemoryError) as caught:
        emit(nn.Linear(64, 64), torch.randn(3, 64), target="sm_90")
    assert "Free some GPU memory" in caught.value.__notes__[0]
    assert not list(tmp_path.rglob("*.choice"))


def test_a_nearly_full_card_tries_fewer_rows(monkeypatch):
    def within_memory(samples, rows, inputs=Samples.inputs):
        if rows > 400:
            raise torch.OutOfMemoryError
        return inputs(samples, rows)

    monkeypatch.setattr(Samples, "inputs", within_memory)
    program = emit(nn.Linear(64, 16), torch.randn(1000, 64), target="sm_90")
    assert name_of(program.source) == "single-tma"


def test_a_kernel_that_ruins_the_context_is_left_out_by_the_next_process(monkeypatch, built):
    with monkeypatch.context() as patch:
        cards.edit_templates(patch, ("gemm", "m = tl.minimum(rows, M - 1)", "m = rows"))
        patch.setattr("quantpass.testing.interpreter.InterpretedRunner.wait", mock.Mock(side_effect=RuntimeError))
        with pytest.raises(errors.UnsupportedDeviceError, match=r"sm_90-paired left the card unusable.*out of bounds"):
            gemm_kernel()
    built.clear()
    with pytest.warns(UserWarning, match="dropped the kernel sm_90-paired,"):
        assert gemm_kernel(nn.Linear(128, 130)) == "single-tma"
    assert "sm_90-paired" not in built


def test_a_huge_call_is_tried_on_fewer_rows_of_the_same_form(monkeypatch):
    tried = []
    monkeypatch.setattr(chooser, "_tune", lambda tuners: tried.extend(each.trial for each in tuners) or 1 / 0)
    layer = blocks.on_meta(lambda: nn.Linear(4096, 4096)).to_empty(device="cpu")
    with pytest.raises(ZeroDivisionError):
        emit(layer, torch.empty(1, 4096).expand(2**20 + 5, -1), target="sm_90")
    assert [site.checked_rows() for site in tried] == [[2**15 + 5]] * 2


def test_explain_names_the_kernels_and_what_was_dropped(monkeypatch):
    cards.edit_templates(monkeypatch, ("gemm", "[left.to(tl.int32), k]", "[left.to(tl.int32) + (K > 64), k]"))
    model, x = blocks.llama_mlp(64, 128), torch.randn(130, 64)
    with as_if_on_a_card(tracing), pytest.warns(UserWarning, match="dropped"):
        report = explain(model, x)
    kernels = {layer.name: layer.kernel for layer in report.layers}
    assert kernels == {"gate": "sm_90-single-tma", "up": "sm_90-single-tma", "down": "sm_90-paired"}
    assert ", on sm_90-paired\n" in str(report)
    assert "dropped the kernel sm_90-single-tma, and uses sm_90-paired" in str(report)


def test_a_card_without_templates_warns_once_and_says_so_in_the_report(monkeypatch):
    monkeypatch.setitem(stand_in.CARDS, "sm_90", stand_in.Card(75, 1, 1024))
    layers = {"first": nn.Linear(64, 64), "stack": torch.randn(3, 64, 40)}
    model, x = blocks.Layers(lambda m, x: torch.bmm(m.first(x), m.stack), **layers), torch.randn(3, 2, 64)
    with as_if_on_a_card(tracing), pytest.warns(UserWarning, match=r"no kernels of its own for .*sm_75") as caught:
        report = explain(model, x)
    assert sum("vendor route" in str(warning.message) for warning in caught) == len(report.notes) == 1
    outcomes = [(layer.kernel, layer.reason) for layer in report.layers]
    assert outcomes == [("vendor", None), (None, "this card has no fast kernel for experts")]


def test_doctor_checks_every_candidate(monkeypatch):
    monkeypatch.setattr(doctor_sites, "_N", 24)
    monkeypatch.setattr(doctor_sites, "_K", 64)
    monkeypatch.setattr(sites.Site, "checked_rows", lambda site: [site.low])
    cards.edit_templates(monkeypatch, ("gemv", "[x, w, sums{{ i }}]", "[w, w, sums{{ i }}]"))
    with stand_in.answering_for("sm_90"):
        found = doctor._card(torch.device("cuda", 0), faults := [])
    assert found["gpu check"].startswith("32 of 36 kernels passed")
    assert [fault.split("[")[1].split()[0] for fault in faults] == ["sm_90-gemv", "sm_90-gemv-wide"] * 2  # int8, int4


def test_an_op_on_the_second_card_asks_only_about_that_card(monkeypatch):
    second, current = torch.device("cuda", 1), []
    monkeypatch.setattr(stand_in, "_GPU", second)
    monkeypatch.setattr(stand_in, "working_on", lambda device: current.append(device) or contextlib.nullcontext())
    asked, card = [], triton.cards.Card
    monkeypatch.setattr(triton.cards, "Card", lambda device, *rest: asked.append(device) or card(device, *rest))
    layer, x = nn.Linear(64, 64), torch.randn(3, 64)
    program = emit(layer, x, target="sm_90")
    assert set(asked) == set(current) == {second}
    assert "set_device(1)" in program.source
    assert "index=0" not in program.source
    assert error(program.run(x), layer(x)) < 0.02


def test_trials_take_the_callers_card_and_stream_and_refuse_a_capture(monkeypatch):
    cuda, second = mock.MagicMock(), torch.device("cuda", 1)
    for name in ("device", "stream", "current_stream", "synchronize", "is_current_stream_capturing"):
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    context = working_on(second)
    cuda.current_stream.assert_called_once_with(second)  # In this thread, though another may enter it.
    with context:
        cuda.device.assert_called_once_with(second)
        cuda.stream.assert_called_once_with(cuda.current_stream.return_value)
    cuda.device.return_value.__exit__.return_value = cuda.stream.return_value.__exit__.return_value = False
    runner = trials.Runner(triton.cards.Card(second, "card", 90, 132))
    with pytest.raises(errors.OptionError, match="Call the model once before you capture it"), runner.session():
        pass
    cuda.synchronize.assert_not_called()
