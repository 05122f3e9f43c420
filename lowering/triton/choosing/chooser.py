"""Chooses a kernel for each `Site`, or call of an op: the fastest candidate that gives the right answer on this GPU."""

import contextlib
import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Collection, Iterator

import torch
from torch._dynamo.utils import dynamo_timed
from torch._inductor import config

from quantpass.errors import OptionError, QuantpassError, UnsupportedDeviceError
from quantpass.lowering.triton.cards import Card
from quantpass.lowering.triton.choosing import records, trials
from quantpass.lowering.triton.choosing.records import Record
from quantpass.lowering.triton.choosing.sites import Site
from quantpass.runtime import ops

# The label of the trials in Dynamo's compile-time metrics.
TIMER = "quantpass.choose_kernels"
# A trial takes fewer rows than the call when its widest tensor would have more elements than this.
_MOST_ELEMENTS = 1 << 27


@dataclasses.dataclass(frozen=True)
class KernelChoice:
    site: Site
    kernel: str
    record: Record  # empty on a stand-in card, where nothing runs

    def __str__(self) -> str:
        def outcome(name: str) -> str:
            times = "/".join(f"{1e3 * time:.0f}" for time in self.record.milliseconds.get(name, ()))
            return f"{name} (dropped)" if name in self.record.dropped else f"{name} ({times} us)" if times else name

        others = ", ".join(outcome(name) for name in self.site.candidates() if name != self.kernel)
        return f"{self.site}: {outcome(self.kernel)}" + f", over {others}" * bool(others)

    @property
    def notes(self) -> list[str]:
        """Advice about the card, and the kernels that were dropped. Each is warned of once, and shown by `explain`."""
        notes = [advice] if (advice := self.site.card.advice(self.site.codes)) else []
        for name, reason in self.record.dropped.items():
            notes.append(
                f"quantpass dropped the kernel {name}, and uses {self.kernel}. {_report(self.site, name, reason)}"
            )
        return notes


def choose(sites: Collection[Site], autotune: bool = True) -> dict[Site, KernelChoice]:
    """Without `autotune`, each site gets the first of its candidates that passes the check."""
    choices: dict[Site, KernelChoice] = {}
    for card in dict.fromkeys(site.card for site in sites):
        choices |= _choose_on(card, [site for site in dict.fromkeys(sites) if site.card == card], autotune)
    for note in (note for choice in choices.values() for note in choice.notes):
        _warn_once(note)
    return choices


def check_every_candidate(sites: Collection[Site]) -> list[str]:
    """A report for each candidate that fails at one of these sites, which share a card. Ignores cached records."""
    runner = trials.runner_for(next(iter(sites)).card)
    assert runner is not None
    tuners = [_Tuner(runner, site, Record(), is_timed=False, most_elements=0) for site in sites]
    with trials.isolated_from_compilation(), runner.session():
        for step in (_Tuner.generate, _Tuner.check):
            for tuner in tuners:
                for name in tuner.remaining():
                    step(tuner, name, tuner.trial)
    return [_report(tuner.site, *dropped) for tuner in tuners for dropped in tuner.record.dropped.items()]


def _choose_on(card: Card, sites: list[Site], autotune: bool) -> dict[Site, KernelChoice]:
    if (runner := trials.runner_for(card)) is None:
        return {site: KernelChoice(site, site.candidates()[0], Record()) for site in sites}
    # Only GEMMs are timed. They all give the same sums, while two quantize kernels may round a norm differently.
    may_time = autotune and _may_time()
    timed = {site: may_time and site.op is not ops.QUANTIZE and len(site.candidates()) > 1 for site in sites}
    found = {site: records.read(site, timed[site]) for site in sites}

    def tuners(most_elements: int) -> list[_Tuner]:
        waiting = [site for site in sites if found[site].kernel is None]
        return [_Tuner(runner, site, found[site], timed[site], most_elements) for site in waiting]

    if not all(record.kernel for record in found.values()):
        with dynamo_timed(TIMER), trials.isolated_from_compilation(), runner.session():
            with contextlib.suppress(torch.OutOfMemoryError):
                _tune(tuners(_MOST_ELEMENTS))
            _tune(tuners(most_elements=0))  # After running out of memory, try the remaining sites at few rows.
    return {site: KernelChoice(site, str(record.kernel), record) for site, record in found.items()}


def _may_time() -> bool:
    setting = os.environ.get("QUANTPASS_AUTOTUNE") or "1"
    if setting not in ("0", "1"):
        raise OptionError(f"QUANTPASS_AUTOTUNE is {setting!r}. Set it to 0 or 1.")
    return setting == "1" and not config.deterministic and not torch.are_deterministic_algorithms_enabled()


def _tune(tuners: list["_Tuner"]) -> None:
    """Times the candidates, then checks each site's fastest in full, and falls back to the next until one passes.

    Each round generates all its kernels before it runs any, so that they compile in parallel.
    """
    for step in (_Tuner.generate, _Tuner.time):
        for tuner in (tuner for tuner in tuners if tuner.is_timed):
            for name in tuner.remaining():
                step(tuner, name, tuner.trial)
    while tuners := [tuner for tuner in tuners if tuner.record.kernel is None]:
        best = [(tuner, tuner.fastest()) for tuner in tuners]
        for step in (_Tuner.generate, _Tuner.check):
            for tuner, name in best:
                for variant in dict.fromkeys([tuner.trial, tuner.trial.raw_product()]):
                    step(tuner, name, variant)
        for tuner, name in best:
            if name in tuner.remaining():
                tuner.record.kernel = name
                records.write(tuner.site, tuner.is_timed, tuner.record)


class _Tuner:
    """Builds, checks and times one site's candidates. One that fails a step is dropped, and later steps skip it."""

    def __init__(self, runner: trials.Runner, site: Site, record: Record, is_timed: bool, most_elements: int) -> None:
        self.runner, self.site, self.record, self.is_timed = runner, site, record, is_timed
        self.trial = site.with_memory_limit(most_elements)
        record.milliseconds.clear()  # An earlier attempt may have timed other row counts.
        self.wrappers: dict[tuple[str, Site], str] = {}
        self.passed: set[tuple[str, Site]] = set()

    def remaining(self) -> list[str]:
        return [name for name in self.site.candidates() if name not in self.record.dropped]

    def fastest(self) -> str:
        """The remaining candidate with the lowest geometric mean of its times, or the first if none was timed."""
        if not (remaining := self.remaining()):
            reports = " ".join(_report(self.site, *dropped) for dropped in self.record.dropped.items())
            raise UnsupportedDeviceError(
                f"No kernel gives the right answer on {self.site.card}, not even the vendor's library. Use plain "
                f"torch.compile on this card, or skip the layer. {reports}"
            )
        return min(remaining, key=lambda name: math.prod(self.record.milliseconds.get(name, ())))

    def generate(self, name: str, variant: Site) -> None:
        if name in self.remaining() and (name, variant) not in self.wrappers:
            with self._dropping(name, "it failed to build"):
                self.wrappers[name, variant] = trials.generate(variant, name)

    def check(self, name: str, variant: Site) -> None:
        if name in self.remaining() and (name, variant) not in self.passed:
            with self._dropping(name, "it failed to build or to launch"):
                wrapper = self.wrappers[name, variant]
                if found := trials.disagreement(self.runner, wrapper, self.runner.samples(variant)):
                    self.record.dropped[name] = found
                self.passed.add((name, variant))

    def time(self, name: str, variant: Site) -> None:
        self.check(name, variant)
        if name in self.remaining():
            with self._dropping(name, "it failed while it was timed"):
                samples = self.runner.samples(variant)
                self.record.milliseconds[name] = trials.milliseconds(self.runner, self.wrappers[name, variant], samples)

    @contextlib.contextmanager
    def _dropping(self, name: str, reason: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:  # This is not the kernel's fault, so the kernel is not dropped.
            error.add_note(f"quantpass was checking the kernels for {self.site}. Free some GPU memory, and call again.")
            raise
        except QuantpassError:
            raise
        except Exception as error:
            self.record.dropped[name] = f"{reason}: {type(error).__name__}: {str(error).strip()[-400:]}"
            self._stop_if_fatal(name)

    def _stop_if_fatal(self, name: str) -> None:
        """Bans the kernel and raises if it broke the CUDA context, as an out-of-bounds access does."""
        try:
            self.runner.wait()
        except RuntimeError as error:
            records.ban(self.site, name, self.record.dropped[name])
            raise UnsupportedDeviceError(
                f"The kernel {name} left the card unusable in this process. Start the program again, and quantpass "
                f"will leave that kernel out. {_report(self.site, name, self.record.dropped[name])}"
            ) from error


def _report(site: Site, name: str, reason: str) -> str:
    return f"Please report this: [{name} for {site} on {site.card}, {records.versions()}: {reason}]"


@functools.cache
def _warn_once(note: str) -> None:
    warnings.warn(note, stacklevel=1)
