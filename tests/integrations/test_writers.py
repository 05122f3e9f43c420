"""Any library can save a model that holds stored weights."""

import accelerate
import blocks
import peft
import pytest
import safetensors.torch
import torch
import transformers
from harness import assert_same_state, error
from torch import nn

import quantpass as qp

pytestmark = pytest.mark.by_definition
IDS = torch.tensor([[3, 14, 15, 92, 6, 5]])
WRITERS = {
    "save_file": lambda model, path: safetensors.torch.save_file(model.state_dict(), path),
    "save_model": lambda model, path: safetensors.torch.save_model(model, str(path)),
    "accelerate": lambda model, path: accelerate.utils.save(model.state_dict(), path, safe_serialization=True),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("writer", WRITERS)
def test_a_safetensors_writer_gets_the_floats_and_they_give_the_codes_back(tmp_path, writer, dtype):
    def make():
        torch.manual_seed(0)
        return qp.quantize_(nn.Sequential(nn.Linear(70, 64), nn.Linear(70, 64), transformers.Conv1D(64, 70)).to(dtype))

    WRITERS[writer](model := make(), path := tmp_path / "model.safetensors")
    state = safetensors.torch.load_file(path)
    assert state.keys() == model.state_dict().keys()
    assert all(torch.equal(state[name], tensor) for name, tensor in model.state_dict().items())
    assert all(weight._written is None for weight in model.parameters() if weight.dim() == 2), "no floats are kept"
    model.load_state_dict(state)
    assert_same_state(model, make())


def test_a_parameter_itself_is_refused_with_the_remedy(tmp_path):
    with pytest.raises(qp.errors.WeightError, match="state_dict"):
        safetensors.torch.save_file(dict(qp.quantize_(nn.Linear(64, 64)).named_parameters()), tmp_path / "a")


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("target", ["embed_tokens", "lm_head"])
@pytest.mark.parametrize("by", ["peft", "transformers"])
def test_an_adapter_on_the_embedding_or_the_head(tmp_path, target, by):
    def base():
        torch.manual_seed(0)
        return qp.quantize_(blocks.llama(tied=False))

    config = peft.LoraConfig(target_modules=[target], init_lora_weights=False)
    if by == "peft":
        model = peft.get_peft_model(base(), config)
    else:
        (model := base()).add_adapter(config)
    model.save_pretrained(tmp_path)
    assert error(model(IDS).logits, base()(IDS).logits) > 0.05
    assert torch.equal(peft.PeftModel.from_pretrained(base(), tmp_path)(IDS).logits, model(IDS).logits)


def test_a_sentence_transformer_keeps_its_codes_and_its_skips(tmp_path):
    from sentence_transformers import SentenceTransformer

    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **sizes)).save_pretrained(tmp_path / "float")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(tmp_path / "float")
    model = qp.quantize_(SentenceTransformer(str(tmp_path / "float"), device="cpu"), qp.Recipe(skip="0.*.query"))
    model.save(str(tmp_path / "int8"), create_model_card=False)
    again = SentenceTransformer(str(tmp_path / "int8"), device="cpu")
    assert_same_state(again, model)
    reasons = {layer.name: layer.reason for layer in qp.explain(again[0].auto_model, IDS % 7).layers if layer.reason}
    assert reasons == {"encoder.layer.0.attention.self.query": "skipped by the recipe"}
