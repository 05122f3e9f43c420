"""These fail if Inductor's text changes, so that an edit of ours no longer finds it."""

import re

import blocks
import pytest
import torch

from quantpass.core import compat, processor
from quantpass.errors import UnsupportedTorchError
from quantpass.lowering import generated_code
from quantpass.testing import emit
from quantpass.testing.program import read_launches


def test_each_cpu_kernel_names_the_processor_and_gelu_uses_our_erf():
    model = blocks.Layers(lambda m, x: m.block(x).cumsum(0).sin(), block=blocks.gelu_block())
    source = emit(model, torch.randn(5, 200), target="cpu").source
    assert source.count(f"'''{processor.stamp()}") == source.count("cpp_kernels.add(") > 2
    assert "qp::on_lanes<qp::erf>" in source or not compat.vector_extensions()


@pytest.mark.parametrize(
    "edit",
    [
        generated_code.with_package_checks,
        generated_code.with_wide_indices,
        generated_code.with_kept_binaries,
        lambda text: generated_code.with_processor_stamp(text, "stamp"),
        lambda text: generated_code.with_name(text.replace("kernel", "other"), "name"),
    ],
    ids=["package", "indices", "binaries", "stamp", "name"],
)
def test_an_edit_that_matches_nothing_raises(edit):
    with pytest.raises(UnsupportedTorchError, match="nothing matches"):
        edit('extern "C" void kernel() {}')


def test_a_kernel_with_helpers_of_its_own_gets_its_own_file():
    kernel = 'extern "C" void kernel(float* x) { x[0] = 1; }'
    assert generated_code.can_share_a_file(f"#include <cmath>\n{kernel}")
    assert not generated_code.can_share_a_file(f"inline int helper() {{ return 1; }}\n{kernel}")


@pytest.mark.parametrize(
    "wrapper",
    [
        "def call(args):\n    triton_poi_0.run(args)",
        "def call(args):\n    cpp_fused_0(args)",
        "kernel = new_builder('extern \"C\" void kernel() {}')",
        "class Kernels:\n    @triton_heuristics.template()\n    def kernel(): pass",
        "kernel = async_compile.triton('kernel', '')\nlaunch(kernel)",
    ],
    ids=["Triton launch", "C++ launch", "C++ source", "Triton source", "no launch"],
)
def test_a_kernel_that_cannot_be_read_is_never_left_out(wrapper):
    with pytest.raises(UnsupportedTorchError, match="does not know"):
        list(read_launches(wrapper))


def test_a_cpu_wrapper_leaves_the_sizes_of_its_inputs_to_the_guards():
    source = emit(torch.nn.Linear(64, 64), torch.randn(3, 64), target="cpu").source
    assert re.search(r"def call.*\n +pass\n", source, re.S)
    assert "assert_size_stride(arg" not in source
