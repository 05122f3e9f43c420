import pytest
import torch
from harness import DEVICES, Definition, dynamic, error, on_target
from torch import nn

from quantpass import Recipe, calibrate, explain, load, quantize_, save, tune


@pytest.mark.parametrize(
    ("make", "size", "reason"),
    [
        (lambda: nn.Conv2d(8, 20, 1), (7, 9), None),
        (lambda: nn.Conv2d(8, 20, 1, stride=2, bias=False), (7, 8), None),
        (lambda: nn.Conv2d(8, 20, 4, stride=4), (9, 14), None),
        (lambda: nn.Conv2d(8, 20, (2, 3), stride=(2, 3)).to(memory_format=torch.channels_last), (9, 14), None),
        (lambda: nn.Conv1d(8, 20, 2, stride=2), (9,), None),
        (lambda: nn.Conv3d(8, 20, (1, 2, 2), stride=(1, 2, 2)), (3, 4, 6), None),
        (lambda: nn.Conv1d(256, 20, 3, stride=2, padding=1), (10,), None),
        (lambda: nn.Conv1d(256, 20, 3), (9,), None),
        (lambda: nn.Conv1d(8, 20, 3), (9,), "a convolution"),
        (lambda: nn.Conv2d(8, 20, 2), (5, 5), "a convolution"),
        (lambda: nn.Conv2d(8, 20, 1, padding=1), (5, 5), "a convolution"),
        (lambda: nn.Conv2d(8, 20, 1, groups=2), (5, 5), "a convolution"),
        (lambda: nn.Conv2d(8, 20, 2, stride=2, dilation=2), (6, 6), "a convolution"),
        (lambda: nn.Conv3d(8, 20, 2, 2).to(memory_format=torch.channels_last_3d), (2, 4, 4), "a convolution"),
        (lambda: nn.ConvTranspose2d(8, 8, 1), (5, 5), "a convolution"),
    ],
)
def test_only_windows_that_are_cheap_to_lay_out_are_quantized(make, size, reason):
    x = torch.randn(2, (layer := make()).in_channels, *size)
    run = Definition(layer)
    assert error(run(x), layer(x)) < 0.015
    assert run(x).stride() == layer(x).stride()
    assert run.reasons == [reason]


@pytest.mark.parametrize("target", DEVICES)
def test_a_bottleneck_at_any_size(target):
    layers = [nn.Conv2d(3, 64, 2, 2), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 70, 1), nn.ReLU()]
    model = nn.Sequential(*layers).eval()
    run = on_target(target, model, dynamic(torch.randn(2, 3, 8, 12)))
    for batch in (2, 5):
        x = torch.randn(batch, 3, 8, 12)
        assert error(run(x), model(x)) < 0.02


def test_a_calibrated_recipe_leaves_them_in_float(tmp_path):
    model, x = nn.Sequential(nn.Conv2d(8, 20, 1), nn.Linear(64, 64)), torch.randn(1, 8, 2, 64)
    recipe = calibrate(model, [x], Recipe(smooth=0.5))
    report = explain(model, x, recipe=recipe)
    assert [layer.reason for layer in report.layers] == ["calibration does not cover convolutions and experts", None]
    save(quantize_(model, recipe), tmp_path)
    for given in (Recipe(), Recipe(smooth=0.5)):
        assert [bool(layer.reason) for layer in explain(load(model, tmp_path), x, recipe=given).layers] == [True, False]


def test_so_does_a_checkpoint_that_was_tuned_with_no_smoothing(tmp_path):
    model, batches = nn.Sequential(nn.Conv2d(8, 20, 1), nn.Linear(64, 64)), list(torch.randn(2, 1, 8, 2, 64))
    save(quantize_(model, tune(model, batches, min_sqnr=20, recipe=Recipe())), tmp_path)
    assert [bool(layer.reason) for layer in explain(load(model, tmp_path), batches[0]).layers] == [True, False]
