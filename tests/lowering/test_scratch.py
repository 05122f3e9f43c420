from concurrent.futures import ThreadPoolExecutor

import blocks
import torch
from harness import Definition, error

from quantpass import int8_backend
from quantpass.lowering.scratch import with_kept_buffers
from quantpass.testing import emit

WRAPPER = """
async_compile.wait(globals())
def call(args):
    arg0, size = args
    kept = empty_strided_cpu((4, ), (1, ), torch.float32)
    view = reinterpret_tensor(kept, (2, ), (1, ), 2); del kept  # reuse
    large = empty_strided_cpu((1024, 1024), (1024, 1), torch.float32)
    varying = empty_strided_cpu((size, ), (1, ), torch.float32)
    lent = empty_strided_cpu((4, ), (1, ), torch.float32)
    base = empty_strided_cpu((4, ), (1, ), torch.float32)
    alias = base; del base
    cpp_fused_0(arg0, view, large, varying, lent, alias)
    torch.ops.other.op(lent)
    return (reinterpret_tensor(alias, (2, ), (1, ), 0), )
"""


def test_only_small_fixed_buffers_that_stay_inside_are_kept():
    lines = with_kept_buffers(WRAPPER).splitlines()
    assert [line.split()[0] for line in lines if "= scratch[" in line] == ["kept", "view"]


def test_results_do_not_share_memory_across_calls_or_threads():
    model, inputs = blocks.gelu_block(), torch.randn(200, 1, 200).unbind()
    assert "= scratch[" in emit(model, inputs[0], target="cpu").source
    compiled = torch.no_grad()(torch.compile(model, backend=int8_backend).forward)
    expected = [compiled(x).clone() for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert torch.equal(torch.cat(list(pool.map(compiled, inputs))), torch.cat(expected))
    assert error(expected[0], Definition(model)(inputs[0])) < 1e-3
