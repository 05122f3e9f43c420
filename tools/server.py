"""transformers' server, with a loader that quantizes, compiles and warms up its model."""

import dataclasses
import functools
import sys
from typing import Any
from unittest import mock

import torch
from starlette.responses import JSONResponse
from transformers.cli.serve import Serve
from transformers.cli.serving import server
from transformers.cli.serving.model_manager import ModelLoader

from quantpass import Recipe, compile
from quantpass.choices import RECIPE
from quantpass.stored import adopt
from quantpass.tools import hub
from quantpass.tools.generate import load_language_model, store_weights


class Loader(ModelLoader):
    """The server pickles it for the process that runs the model."""

    def __init__(self, name: str, recipe: Recipe, device: str, threads: int | None) -> None:
        super().__init__(device, continuous_batching=True)
        self.name, self.recipe, self.threads = name, recipe, threads

    def load_processor(self, model_id: str) -> Any:
        """With a processor for pictures, the server would fetch any URL that a request names."""
        return hub.load_tokenizer(self.name)

    def load_model_and_processor(self, model_id: str, on_progress: Any = None) -> tuple[Any, Any]:
        if self.threads:
            torch.set_num_threads(self.threads)
        model, tokenizer = load_language_model(self.name, self.device), self.load_processor(model_id)
        store_weights(model, self.recipe)
        if (stored := getattr(model, RECIPE)).kv_cache:
            print("The server's paged cache holds floats, although the checkpoint asks for int8", file=sys.stderr)
            adopt(model, dataclasses.replace(stored, kv_cache=None))
        example = {
            "input_ids": torch.zeros(1, 8, dtype=torch.int64),
            "attention_mask": torch.ones(1, 8, dtype=torch.int64),
        }
        return compile(model, example_inputs={key: each.to(self.device) for key, each in example.items()}), tokenizer


class Server(Serve):
    """Like its base, it serves from the moment that it is made, until it is stopped."""

    def __init__(self, loader: Loader, **settings: Any) -> None:
        self.own_loader = loader
        super().__init__(loader.name, continuous_batching=True, **settings)

    def run(self, *args: Any) -> None:
        self.loader = self.own_loader
        with mock.patch.object(server, "build_server", functools.partial(_with_clear_errors, server.build_server)):
            super().run(*args)


def _with_clear_errors(build: Any, *args: Any, **settings: Any) -> Any:
    """OpenAI's client shows the cause of an error only if the answer has it under these keys."""
    app = build(*args, **settings)
    app.add_exception_handler(ValueError, lambda _, error: JSONResponse({"error": {"message": str(error)}}, 400))
    return app
