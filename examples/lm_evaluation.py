"""Scores a float and a quantized language model with lm-evaluation-harness, on a task made from a local text.

pip install lm-eval
python examples/lm_evaluation.py HuggingFaceTB/SmolLM2-135M-Instruct book.txt [recipe.json]
"""

import json
import sys
import tempfile
from pathlib import Path

import lm_eval
import torch
from lm_eval.models.huggingface import HFLM
from transformers import AutoModelForCausalLM

import quantpass as qp


def main(name: str, text: str, recipe: str | None = None) -> None:
    paragraphs = [line for line in Path(text).read_text(encoding="utf-8-sig").splitlines() if len(line) > 400][-100:]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data.jsonl")
        data.write_text("\n".join(json.dumps({"text": paragraph}) for paragraph in paragraphs))
        task = {
            "task": "local_text",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(data)}},
            "test_split": "test",
            "output_type": "loglikelihood_rolling",
            "doc_to_text": "",
            "doc_to_target": "text",
            "metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
        }

        def score() -> dict[str, float]:
            results = lm_eval.simple_evaluate(HFLM(model, tokenizer=name), tasks=[task], bootstrap_iters=0)["results"]
            return {key: results["local_text"][f"{key},none"] for key in ("word_perplexity", "bits_per_byte")}

        print("float", score())
        qp.quantize_(model, qp.Recipe.load(recipe) if recipe else None)
        print("int8 ", score())


if __name__ == "__main__":
    main(*sys.argv[1:])
