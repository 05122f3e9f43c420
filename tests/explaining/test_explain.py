import pytest
import torch
from blocks import Layers
from expecttest import assert_expected_inline
from harness import Definition, error
from torch import nn

from quantpass import Recipe, errors, explain

pytestmark = pytest.mark.by_definition


def test_the_report():
    def forward(m, picture):
        h = m.conv(picture).flatten(1)
        return m.head(m.kept(m.twice(m.twice(h))))

    model = Layers(
        forward, conv=nn.Conv2d(3, 4, 3), twice=nn.Linear(64, 64), kept=nn.Linear(64, 32), head=nn.Linear(32, 100)
    )
    recipe = Recipe(skip=["kept", "conv"], overrides={"head": {"activations": "float", "rotate": False}})
    report = explain(model, torch.randn(5, 3, 6, 6), recipe=recipe)
    assert [layer.multiply_adds for layer in report.layers] == [5 * 64 * 27, 2 * 5 * 64 * 64, 5 * 64 * 32, 5 * 32 * 100]
    assert report.coverage == pytest.approx((8192 + 3200) / (1728 + 8192 + 2048 + 3200))
    assert_expected_inline(
        str(report),
        """\
layer            shape    work     SQNR  scheme
-------  -------------  ------  -------  ----------------------------
conv     4 x 3 x 3 x 3   11.4%           float: skipped by the recipe
twice          64 x 64   54.0%  40.4 dB  int8 dynamic, rotated
kept           32 x 64   13.5%           float: skipped by the recipe
head          100 x 32   21.1%  47.9 dB  int8 weight-only

Quantized: 2 of 4 layers, 75.1% of the multiply-adds.""",
    )


@pytest.mark.parametrize("recipe", [Recipe(), Recipe(activations="float"), Recipe(activation_scale="tensor")])
@pytest.mark.parametrize("n", [32, 2000])
def test_the_error_is_the_one_that_compiling_gives(recipe, n):
    layer, x = nn.Linear(70, n, bias=False), torch.randn(9, 70)
    (row,) = explain(layer, input=x, recipe=recipe).layers
    assert row.error == pytest.approx(error(Definition(layer, recipe)(x), layer(x)), rel=1e-3)


def test_matmuls_that_the_passes_never_see():
    @torch.compiler.disable
    def eager(m, x):
        return m.hidden(x)

    def forward(m, x):
        return torch.cond(x.sum() < 1e9, lambda x: m.branch(x), lambda x: x * 2, (m.seen(eager(m, x)),))

    model = Layers(forward, hidden=nn.Linear(8, 8), seen=nn.Linear(8, 8), branch=nn.Linear(8, 8))
    report = explain(model, torch.randn(3, 8))
    assert {layer.name: layer.reason for layer in report.layers} == {
        "hidden": "it runs outside the compiled graphs",
        "seen": None,
        "branch": "it is inside torch.cond or another higher-order op",
    }
    assert report.coverage == pytest.approx(1 / 3)


def test_matmuls_in_a_scan_a_map_and_a_sum_of_products():
    from torch._higher_order_ops import map, scan

    def forward(m, x):
        x = scan(lambda state, row: ((state := m.cell(state + row)), state.clone()), x[0].clone(), x)[1]
        return torch.addbmm(x[0], map(lambda row: m.each(row), x), m.stack)

    model = Layers(forward, cell=nn.Linear(8, 8), each=nn.Linear(8, 8), stack=torch.randn(4, 8, 8))
    assert [layer.name for layer in explain(model, torch.randn(4, 3, 8)).layers if layer.reason] == [
        "cell",
        "each",
        "stack",
    ]


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")], ids=["inference", "autocast"])
def test_uncompiled_layers_show_under_any_mode(mode):
    eager = torch.compiler.disable(lambda m, x: m.hidden(x))
    model = Layers(lambda m, x: m.seen(eager(m, x)), hidden=nn.Linear(8, 8), seen=nn.Linear(8, 8))
    with mode():
        assert explain(model, torch.randn(3, 8)).coverage == 0.5


@torch.library.custom_op("tests::experts", mutates_args=())
def experts(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return x @ weights[0]


experts.register_fake(lambda x, weights: torch.empty_like(x))


def test_matmuls_inside_other_ops():
    recur = torch.compiler.disable(lambda m, x: m.lstm(x)[0])

    def forward(m, x):
        return m.pair(experts(m.seen(x), m.stack.mT), recur(m, x))

    members = {"seen": nn.Linear(8, 8), "lstm": nn.LSTM(8, 8), "pair": nn.Bilinear(8, 8, 2)}
    report = explain(Layers(forward, stack=torch.randn(4, 8, 8), **members), torch.randn(3, 8))
    assert {layer.name: layer.multiply_adds // 3 for layer in report.layers if layer.reason} == {
        "stack": 64,
        "lstm.weight_ih_l0": 256,
        "lstm.weight_hh_l0": 256,
        "pair": 128,
    }


def test_graphs_past_the_recompile_limit_are_reported_as_float():
    def block(m, x):
        torch._dynamo.graph_break()
        return m.layer(x) * len(m.tag)

    model = nn.Sequential(*(Layers(block, layer=nn.Linear(8, 8), tag="x" * size) for size in (2, 3, 4, 5)))
    with torch._dynamo.config.patch(recompile_limit=3):
        reasons = [layer.reason for layer in explain(model, torch.randn(3, 8)).layers]
    assert reasons[:3] == [None] * 3
    assert "recompile_limit" in reasons[3]


def test_explaining_does_not_use_up_the_recompile_limit():
    model = Layers(lambda m, x: m.layer(x), layer=nn.Linear(8, 8))
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        assert [explain(model, torch.randn(rows, 8)).coverage for rows in (2, 3, 4)] == [1, 1, 1]
        assert torch.compile(model, backend="eager")(torch.ones(8)).shape == (8,)


def test_nothing_to_quantize():
    report = explain(nn.ReLU(), torch.ones(2))
    assert (report.layers, report.coverage) == ((), 0)
    assert "nothing to quantize" in str(report)


def test_bad_arguments():
    model = nn.Sequential(nn.Linear(8, 8))
    with pytest.raises(errors.RecipeError, match="'lm_head' matches nothing"):
        explain(torch.compile(model), torch.ones(8), recipe=Recipe(skip=["lm_head"]))
    with pytest.raises(errors.ModelError, match="Pass the model first"):
        explain("gpt2")


@pytest.mark.real_sizes
def test_a_layer_too_small_to_gain_stays_float_and_says_so():
    model, x = nn.Sequential(nn.Linear(8, 256), nn.Linear(256, 256), nn.Linear(256, 2)), torch.randn(4, 8)
    assert [layer.reason for layer in explain(model, x).layers] == ["too small to gain", None, "too small to gain"]


def test_graph_breaks_and_recompiles_are_named():
    def step(layer, x):
        torch._dynamo.graph_break()
        return layer(x)

    def forward(m, x):
        return step(m.second, step(m.first, x))

    model, x = Layers(forward, first=nn.Linear(8, 16), second=nn.Linear(16, 8)), torch.randn(2, 8)
    report = explain(model, x)
    assert any("in step: " in place and "graph_break" in place for place in report.graph_breaks)
    assert any("size mismatch" in cause for cause in report.recompiles)
    assert "Graph break at test_explain.py:" in str(report)
    assert "Compiled 2 times: " in str(report)
    whole = explain(model.first, x)
    assert (whole.graph_breaks, whole.recompiles) == ((), ())
