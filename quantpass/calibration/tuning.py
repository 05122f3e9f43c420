"""`tune`: gives the most sensitive layers more bits, within a budget for the error or for the size."""

import bisect
import dataclasses
import glob
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils import _pytree as pytree
from tqdm import tqdm

from quantpass.calibration.calibrating import (
    checked_values,
    default_recipe,
    evaluating,
    fitted_recipe,
    observed_weights,
    with_rounded_weights,
)
from quantpass.calibration.fitting import GroupSample
from quantpass.calibration.judging import Budget, Judge
from quantpass.calibration.observing import Group, Observations, observe
from quantpass.calibration.summary import Summary
from quantpass.choices import Choice
from quantpass.compiler import names
from quantpass.compiler.tracing import observing
from quantpass.core.batches import Batch, each_batch
from quantpass.core.sizes import parse_size
from quantpass.errors import CalibrationError
from quantpass.model.members import as_module
from quantpass.model.planning import plan_weights
from quantpass.plan import layer_of, plan_weight
from quantpass.recipe import Recipe, check_patterns, scheme_for
from quantpass.tensor import from_float
from quantpass.tensor.contents import Contents

# Each group costs one run to rank, so that run is cut to about this many rows where it can be.
_RANKING_ROWS = 512
_INT8, _WEIGHT_ONLY, _FLOAT = 1, 2, 3
# The share of a 4-bit layer's error that int8 leaves.
_LEFT_BY_INT8 = 1 / 100


class _Move(NamedTuple):
    """Takes one group of layers to int8, to weight-only or to float."""

    group: int
    level: int
    gain: float  # the share of the budget that it frees, for each multiply-add that it slows


def tune(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    max_kl: float | None = None,
    min_sqnr: float | None = None,
    max_bytes: int | str | None = None,
    recipe: Recipe | None = None,
) -> Recipe:
    """`recipe`, calibrated, with as little as possible moved to int8, weight-only or float so that the budget holds.

    The budget is on the model's first float output: its mean KL from the float model's, or its
    SQNR in dB. Every second batch is kept out of the fitting, and the result is checked on those.
    `max_bytes`, such as "2GB", limits the stored model. Given alone, it is filled with the moves that gain most.
    The default recipe is `Recipe(smooth="auto")`, in int4 if there is a `max_bytes`. The model is not changed.

    Example:
        quantize_(model, tune(model, batches, max_kl=0.002))
    """
    model, limit = as_module(model, "tune"), math.inf if max_bytes is None else parse_size(max_bytes)
    recipe = default_recipe(Recipe("int4") if recipe is None and max_bytes is not None else recipe)
    only_fills = max_bytes is not None and max_kl is None and min_sqnr is None
    if only_fills:  # This then only ranks the layers.
        max_kl, min_sqnr = (1, None) if getattr(model, "can_generate", bool)() else (None, 0)
    budget = Budget(max_kl, min_sqnr)
    check_patterns(recipe, names.model_names(model))
    batches = list(each_batch(batches))
    if len(batches) < 2:
        raise CalibrationError(f"tune() got {len(batches)} batch(es). Give two or more: half fit, and half check.")
    with evaluating(model), observing():
        observations = observe(model, batches[::2])
        if recipe.calibration is None:
            recipe = with_rounded_weights(model, batches[::2], observations, fitted_recipe(model, observations, recipe))
        search = _Search(model, observations, _skipping_unjudged(model, observations, recipe))
        fitting, checking = (Judge(model, batches[start::2], budget) for start in (0, 1))

        def holds(judge: Judge, moves: Sequence[_Move]) -> bool:
            return budget.used(judge.loss(search.weights(moves))) <= 1

        if (least := search.size([])) > limit:
            raise CalibrationError(
                f"This recipe takes {least} bytes at least, which is over max_bytes. Raise that, or use fewer bits."
            )
        if not only_fills and holds(fitting, []) and holds(checking, []):
            return search.recipe
        moves = search.ranked(Judge(model, [_shortened(batches[0])], budget), budget)
        if only_fills:
            return search.after(search.filling(moves, limit))
        # The last move would leave nothing quantized, so it is never made.
        count = bisect.bisect(range(len(moves)), False, key=lambda count: holds(fitting, moves[:count]))
        stride = 1
        while count < len(moves) and not holds(checking, moves[:count]):
            count += max(min(stride, len(moves) - 1 - count), 1)
            stride *= 2
        if count == len(moves):
            losses = [judge.loss(search.weights(moves[:-1])) for judge in (fitting, checking)]
            raise CalibrationError(
                f"The budget cannot be met. With only {search.describe(moves[-1])} quantized, the model has "
                f"{budget.describe(max(losses, key=budget.used))}. Loosen the budget, or use the float model."
            )
        if (size := search.size(moves[:count])) > limit:
            raise CalibrationError(f"That accuracy takes {size} bytes, which is over max_bytes. Loosen one of the two.")
        return search.after(moves[:count])


def _skipping_unjudged(model: nn.Module, observations: Observations, recipe: Recipe) -> Recipe:
    """Adds to `skip` what only compiled code quantizes, such as a computed weight, since no trial includes it."""
    known = observed_weights(model, observations)
    layers = [layer_of(name) for name in observations.multiply_adds if name not in known]
    return dataclasses.replace(
        recipe, skip=(*recipe.skip, *(glob.escape(each) for each in layers if scheme_for(recipe, each)))
    )


class _Search:
    """Tries recipes with some groups moved. Layers that share an input move together, since they are one launch."""

    def __init__(self, model: nn.Module, observations: Observations, recipe: Recipe) -> None:
        self.model, self.observations, self.recipe = model, observations, recipe
        self.described = observed_weights(model, observations)
        plan = plan_weights(
            recipe, {name: self.described[name] for name, _ in model.named_parameters() if name in self.described}
        )
        self.groups = [
            dataclasses.replace(group, weights=kept)
            for group in observations.groups
            if (kept := [name for name in group.weights if name in plan])
        ]
        if not self.groups:
            raise CalibrationError("The recipe skips every layer that the batches reach, so there is nothing to tune.")
        # quantize_ also stores embeddings, and layers that calibration could not summarise.
        self.groups += [Group([name], Summary(0), ()) for name in plan if name not in observations.layouts]
        self.stored: dict[tuple[str, Any], Tensor] = {}

    def after(self, moves: Sequence[_Move]) -> Recipe:
        levels = {move.group: move.level for move in moves}

        def patterns(level: int) -> list[str]:
            weights = (
                name for group, at in sorted(levels.items()) if at == level for name in self.groups[group].weights
            )
            return [glob.escape(layer) for name in weights for layer in self.described[name].layers]

        overrides = dict(self.recipe.overrides)
        for level, fields in (
            (_INT8, {"dtype": "int8"}),
            (_WEIGHT_ONLY, {"activations": "float", "activation_scale": "row"}),
        ):
            for pattern in patterns(level):  # It goes last, so that it wins.
                overrides[pattern] = {**overrides.pop(pattern, {}), **fields}
        return dataclasses.replace(self.recipe, skip=(*self.recipe.skip, *patterns(_FLOAT)), overrides=overrides)

    def weights(self, moves: Sequence[_Move], groups: Sequence[Group] | None = None) -> dict[str, Tensor]:
        """The weights as `quantize_` would store them after these moves."""
        recipe, found = self.after(moves), {}
        for name in (name for group in groups or self.groups for name in group.weights):
            if (choice := self._choice(name, recipe)).scheme is not None:
                if (name, choice.scheme) not in self.stored:
                    self.stored[name, choice.scheme] = from_float(checked_values(self.model, name), choice)
                found[name] = self.stored[name, choice.scheme]
        return found

    def size(self, moves: Sequence[_Move]) -> int:
        """The bytes of the model's tensors, once it is stored after these moves."""
        recipe, sizes = self.after(moves), {name: weight.nbytes for name, weight in self.model.named_parameters()}
        for name in (name for group in self.groups for name in group.weights):
            sizes[name] = self._bytes(name, recipe)
        return sum(sizes.values()) + sum(buffer.nbytes for buffer in self.model.buffers())

    def filling(self, moves: Sequence[_Move], limit: float) -> list[_Move]:
        """Each move that still fits, in turn. Weight-only is left out, since it costs speed and no bytes."""
        taken, sizes, free = list[_Move](), dict[int, int](), limit - self.size([])
        for move in (move for move in moves if move.level != _WEIGHT_ONLY):
            before, after = (
                sum(self._bytes(name, recipe) for name in self.groups[move.group].weights)
                for recipe in (self.recipe, self.after([move]))
            )
            if 0 < (added := after - sizes.get(move.group, before)) <= free:
                taken.append(move)
                sizes[move.group], free = after, free - added
        return taken

    def _bytes(self, name: str, recipe: Recipe) -> int:
        weight, choice = self.model.get_parameter(name), self._choice(name, recipe)
        return Contents.waiting(weight.shape, choice).nbytes if choice.scheme else weight.nbytes

    def ranked(self, judge: Judge, budget: Budget) -> list[_Move]:
        """All moves, best first. Each group is judged alone, and weight-only counts as half as slow as float."""
        moves, most_rows = [], max(group.summary.count for group in self.groups)
        for index, group in enumerate(tqdm(self.groups, "ranking layers", leave=False, disable=None)):
            used = budget.used(judge.loss(self.weights([], [group])))
            if not group.summary.count:  # It counts as a layer of its size, unless the batches never read it.
                size = self.model.get_parameter(group.weights[0]).numel()
                moves += [_Move(index, _FLOAT, used / (size * most_rows))] * (used > 0)
                continue
            gain = used / sum(self.observations.multiply_adds[name] for name in group.weights)
            if (scheme := self._choice(group.weights[0], self.recipe).scheme) and scheme.format.bits == 4:
                moves += [
                    _Move(index, _INT8, 6 * gain),
                    _Move(index, _FLOAT, gain * _LEFT_BY_INT8),
                ]  # by the bytes added
                continue
            left = self._left_by_weights(group)
            if left < 0.5:
                moves += [_Move(index, _WEIGHT_ONLY, 2 * gain * (1 - left)), _Move(index, _FLOAT, 2 * gain * left)]
            else:
                moves.append(_Move(index, _FLOAT, gain))
        return sorted(moves, key=lambda move: (-move.gain, move.level))

    def describe(self, move: _Move) -> str:
        return " and ".join(layer_of(name) for name in self.groups[move.group].weights)

    def _left_by_weights(self, group: Group) -> float:
        """The share of a group's own error that stays when its input is not rounded."""
        name = group.weights[0]
        choice = self._choice(name, self.recipe)
        assert choice.scheme is not None
        matrix, (pre_scale, _), errors = choice.layout.lines(checked_values(self.model, name)), choice.vectors, []
        for scheme in (choice.scheme.weight_only(), choice.scheme):
            sample = GroupSample([matrix], group.summary, choice._replace(scheme=scheme))
            errors.append(sample.best(sample.spread if pre_scale is None else pre_scale.to(matrix.device))[0])
        return max(errors[0] / errors[1], 1e-9) if errors[1] else 1.0

    def _choice(self, name: str, recipe: Recipe) -> Choice:
        return plan_weight(recipe, self.described[name]).with_statistics(recipe)


def _shortened(batch: Batch) -> Batch:
    """The first items of a batch of token sequences."""
    tensors = [leaf for leaf in pytree.tree_leaves(batch) if isinstance(leaf, Tensor)]
    if (
        not tensors
        or tensors[0].is_floating_point()
        or any(t.dim() != 2 or t.shape != tensors[0].shape for t in tensors)
    ):
        return batch
    return pytree.tree_map_only(Tensor, lambda tensor: tensor[: max(_RANKING_ROWS // tensor.shape[1], 1)], batch)
