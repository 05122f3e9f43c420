"""The ledger and the planner, against a model of the staging memory."""

import dataclasses

from hypothesis import given, settings
from hypothesis import strategies as st

from quantpass.offloading.ledger import ALIGNMENT, SMALL, Layout, Ledger, Use, total
from quantpass.offloading.planner import Rates, plan, simulate

RATES = Rates(multiply_adds=1e9, device_bytes=1e12, copied_bytes=1e9)
MB = 1 << 20


@dataclasses.dataclass(eq=False)
class Weight:
    size: int


class Memory:
    """Knows what the last copy to each unit brought, and which copies have been waited for."""

    def __init__(self, capacity, unit):
        self.units, self.unit, self.in_use, self.batches = [None] * (capacity // unit), unit, set(), []

    def span(self, weight, offset):
        assert 0 <= offset <= offset + weight.size <= len(self.units) * self.unit, "beyond the budget"
        return range(offset // self.unit, (offset + weight.size) // self.unit)

    def start(self, copies):
        self.batches.append(list(copies))
        for weight, offset in copies:
            for index in self.span(weight, offset):
                assert index not in self.in_use, "a kernel still reads this"
                self.units[index] = (weight, offset, len(self.batches))
        return len(self.batches)

    def run(self, ledger, weights, hint=None):
        for weight, slot in zip(weights, ledger.claim(weights), strict=True):
            span = self.span(weight, slot.offset)
            assert {self.units[index] for index in span} == {(weight, slot.offset, slot.copy)}, (
                "not what was waited for"
            )
            self.in_use.update(span)
        if hint:
            ledger.hint(hint)
        self.in_use.clear()
        ledger.release()


@st.composite
def programs(draw):
    unit = draw(st.sampled_from([ALIGNMENT, SMALL // 2]))
    weights = [Weight(unit * size) for size in draw(st.lists(st.integers(1, 12), min_size=1, max_size=14))]
    group = st.lists(st.sampled_from(weights), min_size=1, max_size=3, unique=True).map(tuple)
    uses = draw(st.lists(st.builds(Use, group, st.integers(0, 10**8)), min_size=1, max_size=20))
    strays = draw(st.lists(group, max_size=3))
    least = max(map(total, [*(use.weights for use in uses), *strays])) // unit
    capacity = unit * draw(st.integers(least, total(weights) // unit + 1))
    groups = [use.weights for use in uses]
    detour = draw(st.lists(st.sampled_from(groups + strays), max_size=15))
    return unit, uses, capacity, [*groups, *detour, *groups, *groups], draw(st.booleans())


@settings(max_examples=max(300, settings().max_examples * 20))
@given(programs())
def test_a_plan_keeps_the_budget_and_serves_any_order(program):
    unit, uses, capacity, order, hints = program
    forecast = plan(uses, capacity, RATES)
    assert total(forecast.layout.resident) <= capacity
    assert forecast.moved_bytes == 0 or total({weight for use in uses for weight in use.weights}) > capacity
    memory = Memory(capacity, unit)
    for layout in (Layout(), forecast.layout):
        ledger = Ledger(capacity, memory.start)
        ledger.follow(layout)
        for weights, following in zip(order, [*order[1:], None], strict=True):
            memory.run(ledger, weights, following if hints else None)


def chain(count, size, work):
    return [Use((Weight(size),), work) for _ in range(count)]


def test_copies_hide_behind_compute_that_covers_them():
    forecast = plan(chain(40, 4 * MB, 8 * MB), 40 * MB, RATES)
    assert forecast.stall_seconds < 1e-9
    assert forecast.moved_bytes == (40 - 8) * 4 * MB, "two buffers are enough, and the rest is resident"


def test_the_link_never_rests_when_it_is_the_limit():
    forecast = plan(chain(40, 4 * MB, 2 * MB), 40 * MB, RATES)
    step = forecast.compute_seconds + forecast.stall_seconds
    assert step < 1.02 * forecast.moved_bytes / RATES.copied_bytes


def test_one_buffer_cannot_overlap():
    forecast = simulate(Layout(tuple(chain(10, 4 * MB, 8 * MB))), 4 * MB, RATES)
    assert abs(forecast.stall_seconds - 40 * MB / RATES.copied_bytes) < 1e-9


def test_a_weight_that_no_compute_covers_stays():
    table = Use((Weight(16 * MB),), 0)
    assert table.weights[0] in plan([table, *chain(30, 4 * MB, 5 * MB)], 24 * MB, RATES).layout.resident


def test_small_weights_travel_together():
    uses, memory = chain(400, SMALL // 16, 1), Memory(4 * SMALL, SMALL // 16)
    ledger = Ledger(4 * SMALL, memory.start)
    ledger.follow(Layout(tuple(uses)))
    for use in uses:
        memory.run(ledger, use.weights)
    assert len(memory.batches) < 40
