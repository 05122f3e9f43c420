import concurrent.futures
import contextlib
import os
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import torch
import transformers
from command_line import WORDS, text_model

from quantpass.tools import hub
from quantpass.tools.cli import main

openai = pytest.importorskip("openai")
pytest.importorskip("transformers", minversion="5.27")
pytestmark = pytest.mark.real_sizes


@contextlib.contextmanager
def server(folder):
    """Gives a client, and the lines that the server has printed since it began to listen, once it has stopped."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "quantpass", "serve", folder, "--port", str(port), "--threads", "1"]
    settings = {"env": os.environ | {"TORCH_LOGS": "dynamo"}, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, **settings) as process:
        before, after = [], []
        try:
            while "Uvicorn running" not in (line := process.stdout.readline()):
                assert line, "".join(before[-40:])
                before.append(line)
            assert f"http://127.0.0.1:{port}" in line
            assert any("start tracing" in line for line in before)
            yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0), after
        finally:
            process.send_signal(signal.SIGINT)
            after += process.stdout.readlines()


def test_a_converted_folder_is_served(tmp_path):
    floats, folder = (
        text_model(tmp_path / "float", num_hidden_layers=2, initializer_range=0.2, eos_token_id=None),
        str(tmp_path / "int8"),
    )
    Path(floats, "chat_template.jinja").write_text("{% for each in messages %}{{ each.content }} {% endfor %}")
    assert main(["convert", floats, folder, "--kv-cache", "int8"]) == 0
    model, tokenizer = hub.load_model(floats, torch.float32), hub.load_tokenizer(folder)
    prompts = [" ".join(WORDS[10 * i + 2 : 11 * i + 5]) for i in range(8)]

    with server(folder) as (client, log):

        def ask(prompt, **settings):
            settings = {"model": folder, "max_tokens": 6, "temperature": 0} | settings
            return client.chat.completions.create(messages=[{"role": "user", "content": prompt}], **settings)

        def checked_answer(prompt):
            """Rounding differs from batch to batch, so each word need only be among the float model's best."""
            text = ask(prompt).choices[0].message.content
            ids = tokenizer(f"{prompt} {text}", add_special_tokens=False, return_tensors="pt").input_ids
            logits = model(ids).logits[0, -7:-1]
            assert (logits.amax(1) - logits.gather(1, ids[0, -6:, None])[:, 0]).max() < 1
            return text

        alone = checked_answer(prompts[0])
        pieces = [chunk.choices[0].delta.content or "" for chunk in ask(prompts[0], stream=True) if chunk.choices]
        assert "".join(pieces) == alone
        with concurrent.futures.ThreadPoolExecutor(8) as threads:
            assert len(set(threads.map(checked_answer, prompts))) == 8

        with pytest.raises(openai.BadRequestError, match="32"):
            ask(" ".join(WORDS[2:50]))
        with pytest.raises(openai.APIStatusError, match="pinned"):
            ask(prompts[0], model=floats)
        request = urllib.request.Request(
            f"{client.base_url}chat/completions", b'{"messages": [', {"Content-Type": "application/json"}
        )
        with pytest.raises(urllib.error.HTTPError) as refusal:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
        assert b"JSON decode error" in refusal.value.read()
        with ask(prompts[0], stream=True, max_tokens=25) as abandoned:
            next(abandoned)
        checked_answer(prompts[1])
    assert not [line for line in log if "start tracing" in line or "building kernels" in line or "Traceback" in line]


def test_bad_requests_to_start_are_refused_at_once(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert main(["serve", text_model(tmp_path), "--port", port]) == 2
    assert "Choose another --host or --port" in capsys.readouterr().err
    assert main(["serve", str(tmp_path / "absent"), "--port", port]) == 2
    assert "There is no folder" in capsys.readouterr().err
    transformers.T5Config().save_pretrained(tmp_path)
    assert main(["serve", str(tmp_path), "--port", port]) == 2
    assert "encoder-decoder" in capsys.readouterr().err
