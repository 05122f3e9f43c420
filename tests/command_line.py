"""What the tests of the commands share."""

import json

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from quantpass.tools import samples
from quantpass.tools.cli import main

WORDS = ["[UNK]", "[START]", *sorted(set(samples.built_in_text().split()))]
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def text_model(folder, kind=transformers.LlamaForCausalLM, **settings):
    """Writes a small model with a tokenizer, and returns its MODEL."""
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing("[START] $A", special_tokens=[("[START]", 1)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    kind(kind.config_class(vocab_size=len(WORDS), max_position_embeddings=32, **SIZES | settings)).save_pretrained(
        folder
    )
    return str(folder)


def result(capsys, *arguments):
    assert main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)
