import subprocess
import sys

import blocks
import pytest
import torch
from diffusers import FluxTransformer2DModel
from harness import assert_same_state, error

from quantpass import Recipe, errors, load, quantize_, save
from quantpass.integrations.diffusers import QuantpassConfig
from quantpass.tools.cli import main

pytestmark = pytest.mark.by_definition
RECIPE = Recipe(skip=["proj_out"], overrides={"*.to_q": {"rotate": False}})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_quantizing_while_loading_and_each_writer_with_each_reader(tmp_path, dtype):
    (model := blocks.flux().to(dtype)).save_pretrained(source := tmp_path / "float", max_shard_size="200KB")
    loaded = FluxTransformer2DModel.from_pretrained(
        source, quantization_config=QuantpassConfig(RECIPE), torch_dtype=dtype
    )
    assert_same_state(loaded, quantize_(model, RECIPE))
    save(model, tmp_path / "ours", max_shard_size="20KB")
    model.save_pretrained(tmp_path / "whole")
    loaded.save_pretrained(tmp_path / "sharded", max_shard_size="20KB")
    for folder in ("ours", "whole", "sharded"):
        assert_same_state(FluxTransformer2DModel.from_pretrained(tmp_path / folder, torch_dtype=dtype), model)
        assert_same_state(load(blocks.on_meta(blocks.flux), tmp_path / folder), model)


def test_a_converted_folder_runs_and_needs_the_integration(tmp_path):
    (model := blocks.flux()).save_pretrained(tmp_path / "float")
    assert main(["convert", str(tmp_path / "float"), out := str(tmp_path / "int8")]) == 0
    inputs = blocks.flux_inputs()
    assert 1e-3 < error(FluxTransformer2DModel.from_pretrained(out)(*inputs).sample, model(*inputs).sample) < 0.04

    program = "import sys, diffusers; diffusers.FluxTransformer2DModel.from_pretrained(sys.argv[1])"
    assert (
        "Unknown quantization type"
        in subprocess.run([sys.executable, "-c", program, out], capture_output=True, text=True).stderr
    )


def test_a_float_model_with_a_quantized_ones_config_saves_and_opens(tmp_path):
    (floats := FluxTransformer2DModel.from_config(quantize_(blocks.flux()).config)).save_pretrained(tmp_path)
    assert_same_state(FluxTransformer2DModel.from_pretrained(tmp_path), floats)


def test_layerwise_casting_is_refused():
    with pytest.raises(errors.WeightError, match="Drop layerwise casting"):
        quantize_(blocks.flux()).enable_layerwise_casting(torch.float8_e4m3fn)
