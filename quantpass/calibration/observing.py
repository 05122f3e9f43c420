"""Runs the float model over batches, and summarises each layer's input."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quantpass.calibration.padding import real_rows, token_masks
from quantpass.calibration.summary import Summary
from quantpass.compiler.tracing import traced
from quantpass.core import dynamo
from quantpass.core.batches import Batch
from quantpass.core.layouts import WeightLayout
from quantpass.errors import CalibrationError
from quantpass.graph.unit import Unit
from quantpass.offloading.tensor import graph_input
from quantpass.passes.insert_observers import Reader, insert_observers
from quantpass.patterns.nodes import aten, value
from quantpass.plan import layer_of
from quantpass.recipe import Recipe
from quantpass.tensor import QuantizedTensor


@dataclasses.dataclass
class Group:
    """Layers that read the same input. They are named by their parameters' first names."""

    weights: list[str]
    summary: Summary
    producers: tuple[str, ...]  # the parameters that could take the group's pre-scale


@dataclasses.dataclass
class Observations:
    groups: list[Group]
    layouts: dict[str, WeightLayout]
    multiply_adds: dict[str, int]


def observe(model: nn.Module, batches: Iterable[Batch]) -> Observations:
    for name, weight in model.named_parameters():
        if isinstance(weight, QuantizedTensor) or weight.is_meta:
            state = "on the meta device" if weight.is_meta else "already quantized"
            raise CalibrationError(f"{name} is {state}. Calibrate the float model, with its weights loaded.")
    observer, count = _Observer(model), 0
    with traced(model, Recipe(), observer.watching, dynamic=None) as run:
        for count, batch in enumerate(batches, 1):
            observer.masks, observer.batch = token_masks(model, batch), count
            run(*batch.args, **batch.kwargs)
    if not count:
        raise CalibrationError("There are no batches to calibrate on. Give a list of the model's inputs.")
    if not observer.summaries:
        raise CalibrationError("The batches reached no layer that can be quantized. See what explain() reports.")
    return observer.result()


def second_moments(model: nn.Module, batches: Sequence[Batch], passes: Iterable[list[Group]]) -> Iterator[list[Tensor]]:
    """For each pass in turn, the sum of x^T x over the input of each of its groups. Each pass runs all the batches."""
    observer = _Moments(model)
    with traced(model, Recipe(), observer.watching, dynamic=None) as run:
        for groups in passes:
            sums = [group.summary.peaks.new_zeros(2 * group.summary.peaks.shape) for group in groups]
            observer.sums = {name: total for group, total in zip(groups, sums, strict=True) for name in group.weights}
            for batch in batches:
                observer.masks = token_masks(model, batch)
                run(*batch.args, **batch.kwargs)
            yield sums


class _Observer:
    def __init__(self, model: nn.Module) -> None:
        self.names = {id(graph_input(weight)): name for name, weight in model.named_parameters()}
        self.masks: list[Tensor] = []
        self.batch = 0
        self.summaries: dict[tuple[str, ...], Summary] = {}
        self.producers: dict[tuple[str, ...], set[tuple[str | None, ...]]] = collections.defaultdict(set)
        self.layouts: dict[str, set[WeightLayout | None]] = collections.defaultdict(set)
        self.multiply_adds: dict[str, int] = collections.defaultdict(int)
        self.graphs: dict[str | None, set[int]] = collections.defaultdict(set)  # that read each parameter

    def watching(self, unit: Unit, *ignored: Any) -> Callable[[list[Any]], Any]:
        """The float graph as a function, which also calls `observe` on each layer's input."""
        insert_observers(unit, self.observe)
        for node in (*unit.calls(aten.mm.default), *unit.calls(aten.addmm.default)):
            if value(node).is_cpu and value(node).itemsize == 2:  # Many processors take ten times as long in 16 bits.
                node.target = _in_fp32(node.target)
        unit.module.recompile()

        def run(args: list[Any]) -> Any:
            for name in map(self.names.get, map(id, args)):
                self.graphs[name].add(id(code))
            return unit.module(*args)

        code = dynamo.code_being_compiled()
        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    def observe(
        self,
        x: Tensor,
        grid: Sequence[int],
        weights: Sequence[Tensor],
        readers: Sequence[Reader],
        producers: Sequence[Any],
    ) -> None:
        uses = [(self.names[id(w)], reader) for w, reader in zip(weights, readers, strict=True) if id(w) in self.names]
        rows = real_rows(x, self.masks, grid)
        if not uses or not len(rows):
            return
        if not rows.isfinite().all():
            raise CalibrationError(
                f"In batch {self.batch}, the input of {layer_of(uses[0][0])} holds NaN or infinity. "
                "Remove that batch, or run the model in a wider float type."
            )
        for name, reader in uses:
            self.layouts[name].add(reader.layout)
            self.multiply_adds[name] += rows.numel() * reader.outputs
        key = tuple(dict.fromkeys(name for name, reader in uses if reader.layout is not None))
        if key:
            self.summaries.setdefault((*key, str(rows.shape[1])), Summary(rows.shape[1])).add(rows)
            sole = len(key) == len(weights)
            self.producers[key].add(tuple(self.names.get(id(producer)) for producer in producers) if sole else ())

    def result(self) -> Observations:
        """A weight has one pre-scale, so the inputs that it is used with form one group."""
        layouts = {name: layout for name, (layout, *others) in self.layouts.items() if layout and not others}
        groups: dict[str, Group] = {}
        for (*key, _), summary in self.summaries.items():
            weights = [name for name in key if name in layouts]
            earlier = {id(groups[name]): groups[name] for name in weights if name in groups}.values()
            group = Group(weights, summary, self._producers(tuple(key)) if weights == key and not earlier else ())
            for other in earlier:
                group.weights = list(dict.fromkeys(other.weights + group.weights))
                summary.merge(other.summary)
            groups |= dict.fromkeys(group.weights, group)
        distinct = list({id(group): group for group in groups.values()}.values())
        return Observations(distinct, layouts, self.multiply_adds)

    def _producers(self, key: tuple[str, ...]) -> tuple[Any, ...]:
        """The parameters that make this input, if every call had the same ones and no other code reads them."""
        (found, *others), rivals = self.producers[key], [seen for k, seen in self.producers.items() if k != key]
        shared = any(set(found) & set(names) for seen in rivals for names in seen)
        return () if others or shared or None in found or any(len(self.graphs[name]) > 1 for name in found) else found


class _Moments(_Observer):
    sums: dict[str, Tensor]

    def observe(self, x: Tensor, grid: Sequence[int], weights: Sequence[Tensor], *others: Any) -> None:
        wanted = [self.sums[name] for weight in weights if (name := self.names.get(id(weight))) in self.sums]
        for total in {id(each): each for each in wanted}.values():
            rows = real_rows(x, self.masks, grid).float()
            total += (rows.t() @ rows).cpu()


def _in_fp32(op: Any) -> Callable[..., Tensor]:
    def widened(*args: Tensor, **kwargs: Any) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return op(*map(Tensor.float, args), **kwargs).to(args[-1].dtype)

    return widened
