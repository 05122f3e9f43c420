"""`quantpass serve`: checks what can fail early, and starts transformers' own server."""

import importlib.util
import socket
import sys

from quantpass import Recipe
from quantpass.errors import ModelError, OptionError, UnsupportedLibraryError
from quantpass.integrations.loading_on_import import check_version
from quantpass.tools import hub

_LOWEST_TRANSFORMERS = (5, 27)
_PAGE_TOKENS = 256
# The most tokens in one step. A longer prompt takes several, between which the other requests go on.
_STEP_TOKENS = 512


def serve(name: str, recipe: Recipe, device: str, threads: int | None, host: str, port: int, cache_tokens: int) -> None:
    if lacking := [
        each for each in ("transformers", "fastapi", "uvicorn", "openai") if not importlib.util.find_spec(each)
    ]:
        raise UnsupportedLibraryError(f"The server needs {lacking[0]}. Install quantpass with its serve extra.")
    if recipe.kv_cache:
        raise OptionError("The server's paged cache cannot be int8. Drop kv_cache from the recipe.")
    _check_address(host, port)
    if hub.load_config(name).is_encoder_decoder:
        raise ModelError(f"{name} is an encoder-decoder, which the server cannot batch. Use a causal language model.")
    check_version("transformers", _LOWEST_TRANSFORMERS)
    from quantpass.tools.server import Loader, Server

    print(f"Once it is compiled, it will answer at http://{host}:{port}/v1 as the model {name}", file=sys.stderr)
    loader = Loader(name, recipe, device, threads)
    loader.load_processor(name)
    pages = {"cb_num_blocks": -(-cache_tokens // _PAGE_TOKENS), "cb_max_batch_tokens": _STEP_TOKENS}
    try:
        Server(loader, host=host, port=port, **pages)
    except RuntimeError as error:  # The model has a process of its own, whose errors arrive as text.
        raise ModelError(f"Cannot serve {name}. {error}") from error


def _check_address(host: str, port: int) -> None:
    """Compiling takes a while, and the server binds only afterwards."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, OverflowError) as error:
        raise OptionError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from error
