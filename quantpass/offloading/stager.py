"""One offloaded model's staging memory: it learns the order of a step, plans it, and serves each use."""

import contextlib
import dataclasses
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from quantpass.errors import OffloadError
from quantpass.offloading.experts import ExpertCache
from quantpass.offloading.ledger import SMALL, Ledger, Use, aligned, total
from quantpass.offloading.mapping import Mapping
from quantpass.offloading.planner import Forecast, Rates, plan
from quantpass.offloading.sources import File, Pages, Piece, Source
from quantpass.offloading.to_cpu import CpuTransport
from quantpass.offloading.to_cuda import CudaTransport

TRANSPORTS: dict[str, Any] = {"cpu": CpuTransport, "cuda": CudaTransport}
# What plans assume, for int8: a few desktop cores or an H100, and an NVMe disk or PCIe 4.
_DEVICE_RATES = {"cpu": (3e11, 3e10), "cuda": (5e14, 2.5e12)}
_DISK_RATE, _HOST_RATE = 2e9, 2.5e10


@dataclasses.dataclass(eq=False)
class Record:
    """A dense tensor whose bytes lie in a source."""

    stager: "Stager"
    source: Source
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    experts: int = 0  # for the codes of a stack, which are staged one expert at a time
    derived: dict[Any, Any] = dataclasses.field(default_factory=dict)  # what the weight program made of it

    def __post_init__(self) -> None:
        self.nbytes = torch.Size(self.shape).numel() * self.dtype.itemsize
        self.size = aligned(self.nbytes)

    def within(self, memory: Tensor, offset: int) -> Tensor:
        """The tensor over those bytes, with a storage of its own: an op's results may not share one."""
        storage = memory.untyped_storage()[offset : offset + self.nbytes]
        return memory.new_empty(0, dtype=self.dtype).set_(storage, 0, self.shape, self.stride)

    @property
    def can_be_mapped(self) -> bool:
        """A small tensor is quicker to copy, and a float matmul's last bits can depend on its operands' alignment."""
        is_suited = self.nbytes >= SMALL and (self.dtype.itemsize == 1 or self.offset % 64 == 0)
        return is_suited and isinstance(self.source, File) and self.source.can_be_mapped

    def read(self) -> Tensor:
        """A copy in host memory."""
        memory = torch.empty(self.nbytes, dtype=torch.uint8, device="cpu")
        self.source.read_into(memory, self.offset)
        return self.within(memory, 0)


class Stager:
    def __init__(
        self, device: torch.device, budget: int, kept: int, capacity: int, scratch: File | None, on_disk: bool
    ) -> None:
        """`kept` bytes of the budget hold the tensors that are not offloaded. New weights go to `scratch`."""
        self.device, self.budget, self.kept, self.capacity, self.scratch = device, budget, kept, capacity, scratch
        self.on_disk = on_disk
        self.rates = Rates(*_DEVICE_RATES[device.type], _DISK_RATE if on_disk else _HOST_RATE)
        self.forecast: Forecast | None = None
        self.moved_bytes = 0
        self.experts: ExpertCache | None = None
        self._lock = threading.RLock()
        self._process = self._depth = 0
        self._is_frozen = False
        _stagers.add(self)

    def keep(self, tensor: Tensor, source: Source | None = None) -> Record:
        """Copies a tensor out to `source`, or to where this model's weights go."""
        if torch.empty_like(tensor, device="meta").stride() != tensor.stride():  # It has gaps or overlaps.
            tensor = tensor.contiguous()
        data = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
        source = source or self.scratch or Pages(aligned(len(data)))
        return Record(self, source, source.append(data), tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """Surrounds a graph or an op. Threads take turns, and an exception leaves nothing held."""
        with self._lock:
            if self._depth == 0:
                self._enter()
            self._depth += 1
            try:
                yield
            except BaseException:
                self._ledger.forget()  # It may have stopped between noting a copy and starting it.
                raise
            finally:
                self._depth -= 1
                if self._depth == 0:
                    self._leave()

    def wait(self, records: Sequence[Record], work: int | None) -> list[Tensor]:
        """The weights of one launch, on the device. A `work` of None marks a use that is no part of a step."""
        weights = tuple(dict.fromkeys(records))
        self._check_fits(weights)
        if work is not None and not self._is_frozen:
            self._note(Use(weights, work))
        try:
            offsets = self._arrived(weights)
        except OffloadError:  # The copy may date from before the user repaired the file.
            self._ledger.forget()
            offsets = self._arrived(weights)
        tensors = {record: self._staged(record, offsets[record]) for record in weights}
        return [tensors[record] for record in records]

    def prefetch(self, records: Sequence[Record]) -> None:
        self._ledger.hint(tuple(dict.fromkeys(records)))

    def release(self) -> None:
        for mapping in self._mappings.values():
            mapping.drop()
        self._ledger.release()

    def owns(self, tensor: Tensor) -> bool:
        spans = (self._transport.memory, *(mapping.bytes for mapping in self._mappings.values()))
        return any(0 <= tensor.data_ptr() - memory.data_ptr() < len(memory) for memory in spans)

    def _enter(self) -> None:
        if self._process != os.getpid():  # The first use, or the first after a fork.
            with torch.inference_mode(False):
                self._transport = TRANSPORTS[self.device.type](self.capacity, self.device)
            self._ledger, self._process = Ledger(self.capacity, self._start), os.getpid()
            self._steps = _Steps()
            self._not_copied: set[Record] = set()  # Each has a slot, which counts its mapping towards the budget.
            self._mappings: dict[File, Mapping] = {}
        if self.on_disk and self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise OffloadError(
                "A CUDA graph cannot capture reads from disk. Offload to host memory, or do not capture."
            )
        self._transport.enter()
        if self._transport.is_capturing or self._is_frozen:
            # A replay writes to the ring unseen, and counts on the resident weights. So from the first
            # capture on, the plan stays, and each graph copies for itself whatever else it needs.
            self._is_frozen, self._ledger.looks_ahead = True, False
            self._settled = {weight for weight, slot in self._ledger.slots.items() if slot.copy is None}
            self._ledger.forget(keep=self._settled)

    def _leave(self) -> None:
        for mapping in self._mappings.values():
            mapping.drop()
            mapping.end_lease()
        self._ledger.abandon()
        if self._transport.is_capturing:
            self._ledger.forget(keep=self._settled)  # Captured copies have not run.
        self._transport.leave()

    def _check_fits(self, weights: tuple[Record, ...]) -> None:
        if total(weights) > self.capacity:
            raise OffloadError(
                f"One op reads {len(weights)} offloaded weights at once, which with the vectors need "
                f"{total(weights) + self.kept} bytes. Raise the budget of {self.budget} bytes to that."
            )
        if self._is_frozen and not self._ledger.fits_ring(weights):
            raise OffloadError(
                "A CUDA graph has fixed this model's offload plan, which has no room for this layer. "
                "Run each path of the model three times before capturing."
            )

    def _note(self, use: Use) -> None:
        if (step := self._steps.add(use)) is not None:
            self.forecast = plan(step, self.capacity, self.rates)
            self._ledger.follow(self.forecast.layout)

    def _arrived(self, weights: tuple[Record, ...]) -> dict[Record, int]:
        slots = self._ledger.claim(weights)
        for slot in slots:
            if slot.copy is not None:
                slot.copy()
                slot.copy = None
        return {weight: slot.offset for weight, slot in zip(weights, slots, strict=True)}

    def _staged(self, record: Record, offset: int) -> Tensor:
        if record in self._not_copied:
            file: Any = record.source
            if record not in self._ledger.homes:
                with contextlib.suppress(OSError, ValueError):
                    return self._mapped(record, file)
                file.can_be_mapped = False
            file.read_into(self._transport.memory[offset : offset + record.nbytes], record.offset)
            self._not_copied.remove(record)
        return record.within(self._transport.memory, offset)

    def _mapped(self, record: Record, file: File) -> Tensor:
        if (mapping := self._mappings.get(file)) is None or len(mapping.bytes) < record.offset + record.nbytes:
            if mapping is not None:  # The offload file has grown.
                mapping.end_lease()
            mapping = self._mappings[file] = Mapping(file)
        mapping.hold(record.offset, record.nbytes)
        if (place := (record.offset, record.shape, record.stride, record.dtype)) not in mapping.tensors:
            with torch.inference_mode(False):
                mapping.tensors[place] = record.within(mapping.bytes, record.offset)
        return mapping.tensors[place]

    def _start(self, copies: list[tuple[Record, int]]) -> Callable[[], None]:
        pieces: list[Piece] = []
        for record, target in copies:
            last = pieces[-1] if pieces else None
            gap = target - last.target if last else 0
            is_mapped = self.device.type == "cpu" and record.can_be_mapped and record not in self._ledger.homes
            (self._not_copied.add if is_mapped else self._not_copied.discard)(record)
            is_alike = last and (last.source, last.is_mapped) == (record.source, is_mapped)
            if last and is_alike and record.offset - last.offset == gap == aligned(last.size):
                pieces[-1] = last._replace(size=gap + record.nbytes)
            else:
                pieces.append(Piece(record.source, record.offset, target, record.nbytes, is_mapped))
            self.moved_bytes += record.nbytes
        return self._transport.start(pieces)


_stagers: "weakref.WeakSet[Stager]" = weakref.WeakSet()


def _after_fork() -> None:
    """The thread that was in a session is not in the child. The child's first session starts all else anew."""
    for stager in _stagers:
        if not stager._lock._is_owned():  # type: ignore[attr-defined]
            stager._lock, stager._depth = threading.RLock(), 0


os.register_at_fork(after_in_child=_after_fork)


class _Steps:
    """Finds the step in a stream of uses, whatever graphs and ops they come from.

    A new step has begun when two uses follow each other as they did before. One repeated use proves
    nothing, since a tied weight comes twice in a step.
    """

    def __init__(self) -> None:
        self.uses: list[Use] = []
        self.places: dict[Any, int] = {}
        self.previous: Any = None
        self.planned: Any = None
        self.candidate: Any = None

    def add(self, use: Use) -> list[Use] | None:
        """The step that begins with this use, when that calls for a new plan."""
        pair, self.previous = (self.previous, use.weights), use.weights
        step = None
        if pair in self.places:
            step, self.uses, self.places = self.uses[self.places[pair] :], [], {}
        self.places[pair] = len(self.uses)
        self.uses.append(use)
        if step is None:
            return None
        # A new plan copies the resident weights again, so it waits for two such steps in a row.
        shape = frozenset((weights, work.bit_length() // 2) for weights, work in step)
        is_new = self.planned is None or self.planned != shape == self.candidate
        self.planned, self.candidate = shape if is_new else self.planned, shape
        return step if is_new else None
