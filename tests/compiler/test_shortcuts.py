"""A block that takes a shortcut skips Dynamo. It must still see every change that Dynamo's guards would."""

import copy
import dataclasses
import gc
import io
import pickle
import random
import weakref

import pytest
import torch
import transformers
from grids import WAYS, slow
from harness import blocks_that_reach, error
from torch import nn

import quantpass as qp

pytestmark = pytest.mark.by_definition
LOG, SETTINGS = [], {"gain": 1.0}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear, self.factors, self.gain = nn.LayerNorm(64), nn.Linear(64, 64), [1.0], 1.0

    def forward(self, x, shift):
        return x + self.linear(self.norm(x)) * self.factors[0] * self.gain * SETTINGS["gain"] + shift


class Stack(nn.Module):
    def __init__(self, kind=Block):
        super().__init__()
        self.blocks = nn.ModuleList(kind() for _ in range(3))

    def forward(self, x, shifts=(0.0, 0.0, 0.0)):
        for block, shift in zip(self.blocks, shifts, strict=True):
            x = block(x, shift)
        return x


@pytest.fixture
def guarded(monkeypatch):
    """The blocks that have gone through Dynamo."""
    return blocks_that_reach("_guarded", monkeypatch)


def with_no_shortcut(model, *args, **kwargs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("quantpass.compiler.in_place.parts.Call.of", lambda *call: None)
        return model(*args, **kwargs)


def settled(model):
    for _ in range(3):
        model(torch.randn(2, 5, 64))
    return model


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("is_stored", [False, True])
def test_only_the_first_block_is_guarded_and_only_at_a_new_size(way, is_stored, guarded):
    model = settled(qp.compile(qp.quantize_(Stack()) if is_stored else Stack()))
    for count, x in enumerate([torch.randn(2, 5, 64), torch.randn(3, 17, 64)]):
        guarded.clear()
        y = model(x)
        assert len(guarded) == count
        assert torch.equal(y, with_no_shortcut(model, x))


CHANGES = {
    "attribute": lambda block: setattr(block, "gain", 2.0),
    "list": lambda block: block.factors.insert(0, 2.0),
    "inner attribute": lambda block: setattr(block.norm, "eps", 1.0),
    "module": lambda block: setattr(block, "norm", nn.Identity()),
    "class": lambda block: setattr(block.norm, "__class__", nn.Identity),
    "parameter": lambda block: setattr(block.linear, "bias", None),
    "write": lambda block: block.linear.weight.neg_(),
    "data": lambda block: setattr(block.linear.weight, "data", torch.randn(64, 64)),
    "strides": lambda block: setattr(block.norm.weight, "data", torch.randn(64, 2)[:, 0]),
    "hook": lambda block: block.norm.register_forward_hook(lambda module, args, y: y * 2),
    "forward": lambda block: setattr(block.norm, "forward", torch.sin),
}


@pytest.mark.parametrize(
    ("change", "is_stored"), [*((name, False) for name in CHANGES), ("write", True), ("data", True)]
)
def test_a_change_to_a_later_block_is_seen_at_once(change, is_stored):
    model, x = settled(qp.compile(qp.quantize_(Stack()) if is_stored else Stack())), torch.randn(2, 5, 64)
    before = model(x)
    CHANGES[change](model.blocks[2])
    after = [model(x) for _ in range(3)]
    assert not torch.equal(after[0], before) or (change == "class" and torch.__version__ < "2.14"), "as Dynamo does"
    assert all(torch.equal(each, with_no_shortcut(model, x)) for each in after)


def test_other_inputs_and_a_changed_global_are_seen(monkeypatch):
    model, x = settled(qp.compile(Stack())), torch.randn(2, 5, 64)
    assert torch.equal(model(x, (0.0, 1.0, 0.0)), with_no_shortcut(model, x, (0.0, 1.0, 0.0)))
    before = settled(model)(x)
    monkeypatch.setitem(SETTINGS, "gain", 2.0)
    assert not torch.equal(after := model(x), before)
    assert torch.equal(after, with_no_shortcut(model, x))


def test_a_model_that_is_given_its_own_output_sees_a_change(monkeypatch):
    model, x = qp.compile(Stack()), torch.randn(2, 5, 64)
    for _ in range(4):
        x = model(x)
    monkeypatch.setitem(SETTINGS, "gain", 2.0)
    assert torch.equal(model(x), with_no_shortcut(model, x))


def test_a_block_with_side_effects_keeps_them():
    class Noting(Block):
        def forward(self, x, shift):
            LOG.append("ran")
            return super().forward(x, shift)

    model, seen = qp.compile(Stack(Noting)), []
    for block in model.blocks:
        block.register_forward_pre_hook(lambda *call: LOG.clear())
        block.register_forward_hook(lambda *call: seen.append(len(LOG)))
    settled(model)
    assert seen == [1] * 9


def test_no_weight_or_activation_is_kept_alive():
    model, x = settled(qp.compile(Stack())), torch.randn(2, 5, 64)
    references = [weakref.ref(each.untyped_storage()) for each in (x, model(x), model.blocks[2].linear.weight)]
    qp.quantize_(model)
    del x
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.parametrize(
    ("settings", "mode"),
    [
        ({}, torch.inference_mode),
        slow({}, torch.no_grad),
        ({"cache_implementation": "static"}, torch.no_grad),
        pytest.param(
            {"cache_implementation": "static"}, torch.inference_mode, marks=[pytest.mark.slow, pytest.mark.on_kernels]
        ),
    ],
)
def test_decoding_a_padded_batch_past_the_caches_capacity(settings, mode, guarded, monkeypatch):
    monkeypatch.setattr("quantpass.compiler.in_place.growing.SPARE_TOKENS", 5)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    model = qp.compile(transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, **sizes)).eval())
    request = {"attention_mask": torch.tensor([[0, 1, 1], [1, 1, 1]]), "min_new_tokens": 16, "max_new_tokens": 16}
    request |= {"return_dict_in_generate": True, "output_logits": True, "input_ids": torch.randint(3, 99, (2, 3))}
    with mode():
        actual = model.generate(**request, **settings)
        assert 0 < len(guarded) < 24
        expected = with_no_shortcut(model.generate, **request, **settings)
    assert torch.equal(torch.stack(actual.logits), torch.stack(expected.logits))


GAIN = 1.0


def with_closure(gain):
    def scaled(x, shift=0.0):
        return x * gain + shift

    return scaled


class Reading(nn.Module):
    """It reads a value from each kind of place."""

    gain, table, scaled = 1.0, {"gain": [1.0]}, staticmethod(with_closure(1.0))

    def __init__(self):
        super().__init__()
        self.linear, self.act = nn.Linear(64, 64), nn.Tanh()
        self.config = transformers.PreTrainedConfig(inner={"gain": 1.0})

    def forward(self, x, shift):
        gain = GAIN * SETTINGS["gain"] * self.gain * self.table["gain"][0] * self.config.inner["gain"]
        return (x + self.scaled(self.act(self.linear(x))) * gain + torch.ones(()) / 3).float()


ANY_TIME = {
    "global": lambda patch, block: patch.setitem(globals(), "GAIN", 2.0),
    "global dict": lambda patch, block: patch.setitem(SETTINGS, "gain", 2.0),
    "class attribute": lambda patch, block: patch.setattr(Reading, "gain", 2.0),
    "class's dict": lambda patch, block: patch.setitem(Reading.table, "gain", [2.0]),
    "own attribute": lambda patch, block: patch.setitem(vars(block), "gain", 2.0),
    "own config": lambda patch, block: patch.setitem(block.config.inner, "gain", 2.0),
    "closure": lambda patch, block: patch.setattr(Reading.scaled.__closure__[0], "cell_contents", 2.0),
    "default": lambda patch, block: patch.setattr(Reading.scaled, "__defaults__", (1.0,)),
    "method": lambda patch, block: patch.setattr(nn.Tanh, "forward", lambda self, x: x.sin()),
    "default dtype": lambda patch, block: torch.set_default_dtype(torch.float16),
}


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 6))])
def test_changes_at_random_moments_are_seen_as_the_guards_see_them(seed, guarded):
    model, x, chance = qp.compile(Stack(Reading)), torch.randn(2, 5, 64), random.Random(seed)

    def run(model, changes):
        with pytest.MonkeyPatch.context() as patch:
            y = x
            for index, block in enumerate(model.blocks):
                for name in (name for name, moment in changes.items() if moment == index):
                    ANY_TIME[name](patch, block)
                y = block(y, 0.0)
        torch.set_default_dtype(torch.float32)
        return y

    for names in chance.sample([*([name] for name in ANY_TIME), chance.sample(list(ANY_TIME), 3)], len(ANY_TIME) + 1):
        guarded.clear()
        [run(model, {}) for _ in range(3)]
        assert len(guarded) <= 6, "the later blocks take the shortcut again"
        changes = {name: chance.randint(1, 2) for name in names}
        assert torch.equal(run(model, changes), with_no_shortcut(run, model, changes)), changes


def test_a_global_that_no_block_reads_may_change_at_every_step(guarded, monkeypatch):
    model = settled(qp.compile(Stack(Reading)))
    guarded.clear()
    for step in range(3):
        monkeypatch.setitem(globals(), "STEP", step)
        model(torch.randn(2, 5, 64))
    assert not guarded


def test_a_shortcut_finds_its_calibration_after_invalidate():
    model, x = Stack(), torch.randn(2, 5, 64)
    before = settled(qp.compile(model, qp.calibrate(model, [x], qp.Recipe(activations="static"))))(x)
    qp.invalidate(model)
    assert torch.equal(model(x), before)


def test_a_cache_behaves_as_the_float_models_does():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    floats = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, **sizes)).eval()
    ids = torch.randint(99, (2, 30))

    def session(model):
        cache, seen, tokens = model(ids[:, :4]).past_key_values, [], iter(ids[:, 4:].split(1, 1))

        def step(cache):
            seen.extend(model(next(tokens), past_key_values=cache).logits for _ in range(2))
            return cache

        seen.append(step(cache).layers[1].values)
        step(cache).layers[1].values.zero_()
        step(cache).reorder_cache(torch.tensor([1, 1]))
        step(cache).crop(-3)
        length = step(cache).get_seq_length()
        cache.layers[2].keys = torch.ones(2, 2, length, 32)
        step(copy.deepcopy(step(cache)))
        step(pickle.loads(pickle.dumps(step(cache))))
        held = [each for layer in step(cache).layers for each in (layer.keys, layer.values)]
        assert {type(layer) for layer in cache.layers} == {transformers.DynamicLayer}
        assert all(each.is_contiguous() for each in held)
        torch.save(held, file := io.BytesIO())
        return seen + held, file.tell()

    (actual, size), (expected, float_size) = session(qp.compile(copy.deepcopy(floats))), session(floats)
    assert max(map(error, actual, expected)) < 0.05
    assert size == float_size


def test_no_block_is_guarded_while_only_the_caches_length_changes_unless_a_branch_depends_on_it(guarded):
    class Attending(Block):
        def __init__(self):
            super().__init__()
            self.layer_idx = 0

        def forward(self, x, cache):
            keys, _ = cache.update(*[self.linear(x)[:, None]] * 2, self.layer_idx)
            return x + keys.mean(2) * (2 if keys.shape[2] % 8 == 0 else 1)

    def decode(model):
        cache = transformers.DynamicCache()
        return torch.cat([model(token, [cache] * 3) for token in tokens], 1)

    model, tokens = Stack(Attending), torch.randn(40, 1, 1, 64)
    for index, block in enumerate(model.blocks):
        block.layer_idx = index
    decode(qp.compile(model))
    guarded.clear()
    actual = decode(model)
    assert len(guarded) < 25
    assert torch.equal(actual, with_no_shortcut(decode, model))


@dataclasses.dataclass
class Record(transformers.utils.ModelOutput):
    y: torch.Tensor = None
    unused: torch.Tensor = None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("has_more", [False, True])
def test_a_result_that_is_a_record_keeps_all_that_it_holds(mode, has_more, guarded):
    class Model(Block):
        def forward(self, x):
            result = Record(y=self.linear(x))
            if has_more:
                result["more"], result.note = x + 1, "kept"
            return result

    model, x = qp.compile(Model()), torch.randn(2, 5, 64)
    with mode():
        first, *_, last = (model(x) for _ in range(4))
    assert (type(last), vars(last).keys(), last.keys()) == (Record, vars(first).keys(), first.keys())
    assert (hasattr(last, "note"), torch.equal(last.y, first.y)) == (has_more, True)
    assert len(guarded) == (4 if has_more else 2)
