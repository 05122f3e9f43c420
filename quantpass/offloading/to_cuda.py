"""The transport for CUDA compute: a side stream, which a reader thread feeds when a weight is on disk."""

import collections
import concurrent.futures
from collections.abc import Callable, Sequence

import torch
from torch.profiler import record_function

from quantpass.offloading.sources import Pages, Piece

# Reads from disk pass through this many pinned buffers of this size, each filled by its own thread.
_BUFFERS, _CHUNK = 4, 8 << 20


class CudaTransport:
    """From host memory, nothing here blocks the CPU: events order the two streams."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.device, self.side = device, torch.cuda.Stream(device)
        self.memory = torch.empty(capacity, dtype=torch.uint8, device=device)
        self.memory.record_stream(self.side)
        self.main = torch.cuda.current_stream(device)
        self.is_capturing = False
        self.disk: _Disk | None = None

    def enter(self) -> None:
        """Called before a graph or an op runs. The caller's stream may differ from last time."""
        current, was_capturing = torch.cuda.current_stream(self.device), self.is_capturing
        self.is_capturing = torch.cuda.is_current_stream_capturing()
        if self.is_capturing:
            self.side.wait_stream(current)  # A captured stream must fork from the capturing one.
        elif current != self.main and not was_capturing:
            current.wait_stream(self.main)
        self.main = current

    def leave(self) -> None:
        if self.is_capturing:
            self.main.wait_stream(self.side)

    def start(self, pieces: Sequence[Piece]) -> Callable[[], None]:
        launched = self.main.record_event()  # Kernels up to here may still read the targets.
        if self.disk is None and all(isinstance(piece.source, Pages) for piece in pieces):
            copied = self._copy(pieces, launched)
            return lambda: self.main.wait_event(copied)
        self.disk = self.disk or _Disk(self.device)
        future = self.disk.queue.submit(self._copy, pieces, launched)
        return lambda: self.main.wait_event(future.result())

    def _copy(self, pieces: Sequence[Piece], launched: torch.cuda.Event) -> torch.cuda.Event:
        with torch.cuda.device(self.device), torch.cuda.stream(self.side), record_function("quantpass::copy"):
            self.side.wait_event(launched)
            for piece in pieces:
                target = self.memory[piece.target : piece.target + piece.size]
                if isinstance(piece.source, Pages):
                    piece.source.register(self.device)
                    target.copy_(piece.source.bytes[piece.offset : piece.offset + piece.size], non_blocking=True)
                else:
                    assert self.disk is not None
                    self.disk.copy(piece, target)
            return self.side.record_event()


class _Disk:
    def __init__(self, device: torch.device) -> None:
        on_this_card = (torch.cuda.set_device, (device,))  # A new thread would start on cuda:0.
        self.queue = concurrent.futures.ThreadPoolExecutor(1, "quantpass-copy", *on_this_card)
        self.readers = concurrent.futures.ThreadPoolExecutor(_BUFFERS, "quantpass-read", *on_this_card)
        with torch.inference_mode(False):
            self.pages = Pages(_BUFFERS * _CHUNK)
        self.pages.register(device)
        # Each buffer, with the event after which it is free.
        self.buffers = collections.deque((buffer, torch.cuda.Event()) for buffer in self.pages.bytes.split(_CHUNK))

    def copy(self, piece: Piece, target: torch.Tensor) -> None:
        """Starts the copy on the current stream."""

        def read(buffer: torch.Tensor, free: torch.cuda.Event, start: int) -> None:
            free.synchronize()
            piece.source.read_into(buffer, piece.offset + start)

        def send() -> None:
            future, buffer, free, start = reading.popleft()
            future.result()
            target[start : start + len(buffer)].copy_(buffer, non_blocking=True)
            free.record()

        reading: collections.deque[tuple[concurrent.futures.Future[None], torch.Tensor, torch.cuda.Event, int]]
        reading = collections.deque()
        try:
            for start in range(0, piece.size, _CHUNK):
                if len(reading) == _BUFFERS:
                    send()
                self.buffers.rotate()
                buffer, free = self.buffers[0]
                buffer = buffer[: piece.size - start]
                reading.append((self.readers.submit(read, buffer, free, start), buffer, free, start))
            while reading:
                send()
        finally:
            concurrent.futures.wait([future for future, *_ in reading])
