"""A trial builds one candidate kernel for one site as a graph of its own, and runs it on the GPU."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.virtualized import V
from torch.utils._python_dispatch import _disable_current_modes

from quantpass.core import compat
from quantpass.errors import OptionError
from quantpass.lowering.tracing import traced_by_rows
from quantpass.lowering.triton import cards
from quantpass.lowering.triton.choosing.samples import Samples
from quantpass.lowering.triton.choosing.sites import Site

Call = Callable[[list[Any]], Sequence[Tensor]]

# Without epilogue_fusion_first, the work after a GEMM can be fused into the next kernel instead of the GEMM.
SETTINGS = {"epilogue_fusion_first": True, **compat.EPILOGUES_ACROSS_VIEWS}
# Options that are off in a trial. It needs a plain Python wrapper, whatever the model's graph is compiled to.
_PLAIN = ("cpp_wrapper", "graph_partition", "size_asserts", "nan_asserts", "triton.autotune_at_compile_time")


class Runner:
    """Loads, runs and times trials on a real GPU. quantpass.testing has a subclass that interprets the kernels."""

    def __init__(self, card: cards.Card) -> None:
        self.device = card.device
        self._samples: Samples | None = None

    def samples(self, site: Site) -> Samples:
        """The site's samples. Only those of the latest site stay in memory."""
        if self._samples is None or self._samples.site != site:
            self._samples = None
            self._samples = Samples(site, self.device)
        return self._samples

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        with cards.working_on(self.device):
            if torch.cuda.is_current_stream_capturing():
                raise OptionError(
                    "Kernels are checked on the card at their first use, which cannot happen during a CUDA graph "
                    "capture. Call the model once before you capture it."
                )
            self.wait()  # An error in the caller's own work must not count against a kernel.
            yield

    def load(self, wrapper: str, is_timed: bool) -> Call:
        scope = run_wrapper(wrapper)
        if not is_timed:  # The allocator would hand out the block that holds the last candidate's right answer.
            scope["empty_strided_cuda"] = functools.partial(poisoned, device=self.device)
        return scope["call"]

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)

    def milliseconds(self, run: Callable[[], Any]) -> float:
        return benchmarker.benchmark_gpu(run)


def runner_for(card: cards.Card) -> Runner | None:
    """`quantpass.testing` patches this to return None for a stand-in card, on which nothing can run."""
    return Runner(card)


def run_wrapper(wrapper: str) -> dict[str, Any]:
    """The globals of a wrapper that Inductor wrote. `call` takes a list of its inputs."""
    scope: dict[str, Any] = {"__name__": "quantpass_wrapper"}
    exec(compile(wrapper, "<wrapper>", "exec"), scope)
    return scope


def poisoned(size: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: Any = "cpu") -> Tensor:
    """An output buffer with every bit set, so that a float that no kernel writes is NaN."""
    buffer = torch.empty_strided(size, stride, dtype=dtype, device=device)
    buffer.untyped_storage().fill_(0xFF)  # type: ignore[attr-defined]
    return buffer


@contextlib.contextmanager
def isolated_from_compilation() -> Iterator[None]:
    """Kernels are chosen in the middle of a compilation, whose fake tensors and settings must not reach a trial."""
    with contextlib.ExitStack() as stack:
        for context in (_disable_current_modes(), torch._C._DisableAutocast(), V.set_aot_compilation(False)):
            stack.enter_context(context)
        stack.enter_context(config.patch(SETTINGS | dict.fromkeys(_PLAIN, False)))
        with torch.no_grad():
            yield


def generate(site: Site, kernel: str) -> str:
    """The source of Inductor's wrapper for one candidate. Inductor's workers start to compile its kernels at once."""

    def call(rows: Any, *tensors: Tensor) -> list[Tensor]:
        return site.compute(tensors, kernel)

    specs = [(operand.shape, operand.dtype) for operand in site.operands]
    example = site.timed_rows()[-1]
    with traced_by_rows(call, specs, site.card.device, example, site.low != site.high) as (module, fakes):
        torch._check(fakes[0] >= site.low)
        torch._check(site.high is None or fakes[0] <= site.high)
        graph = GraphLowering(module, fakes, shape_env=V.fake_mode.shape_env, is_inference=True)
        with DebugContext(), V.set_graph_handler(graph), V.set_extern_kernel_nodes([]), V.fake_mode:
            graph.run(*fakes)
            with compat.kernels_as_text():
                return graph.codegen()[0].value


def disagreement(runner: Runner, wrapper: str, samples: Samples) -> str | None:
    """Runs a candidate at each of `Site.checked_rows`, and says what it got wrong, if anything."""
    call = runner.load(wrapper, is_timed=False)
    for rows in samples.site.checked_rows():
        if found := samples.disagreement(call([rows, *samples.inputs(rows)])):
            return f"at {rows} rows, {found}"
    return None


def milliseconds(runner: Runner, wrapper: str, samples: Samples) -> list[float]:
    """A candidate's time at each of `Site.timed_rows`."""
    call = runner.load(wrapper, is_timed=True)

    def timed(inputs: list[Any]) -> float:
        return runner.milliseconds(lambda: call(list(inputs)))  # A wrapper empties the list that it gets.

    return [timed([rows, *samples.inputs(rows)]) for rows in samples.site.timed_rows()]
