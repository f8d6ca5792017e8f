"""vLLM in several processes, against transformers."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from engines import DOCUMENT, NEW_TOKENS, OPTIONS, PROMPTS, check, check_generation, engine, save_model

START_SECONDS = 240


def test_tensor_parallelism(tmp_path):
    """Each rank has its own heads' sinks."""
    model = save_model(tmp_path, "granite_swa")
    with engine(tmp_path, tensor_parallel_size=2) as llm:
        check_generation(llm, model, PROMPTS)
        ranks = llm.collective_rpc("attention_calls")
    assert len(ranks) == 2
    for calls in ranks:
        assert calls.keys() >= {"2 heads", "sinks", "window", "mixed"}


def flags(options):
    for name, value in options.items():
        yield f"--{name.replace('_', '-')}"
        if value is not True:
            yield value if isinstance(value, str) else json.dumps(value)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until_healthy(server, open_url, address):
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline:
        assert server.poll() is None, "the server has stopped"
        try:
            return open_url(f"{address}/health", timeout=10).close()
        except OSError:
            time.sleep(0.5)
    raise TimeoutError(f"the server did not start in {START_SECONDS} s")


def test_a_request_to_the_server(tmp_path):
    model = save_model(tmp_path, "gemma2")
    port = free_port()
    address = f"http://127.0.0.1:{port}"
    options = OPTIONS | {"host": "127.0.0.1", "port": port, "skip_tokenizer_init": True}
    command = [Path(sys.executable).with_name("vllm"), "serve", tmp_path, *flags(options)]
    body = {"prompt": DOCUMENT, "max_tokens": NEW_TOKENS, "temperature": 0, "logprobs": 0}
    body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    request = urllib.request.Request(
        f"{address}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    open_url = urllib.request.build_opener(urllib.request.ProxyHandler({})).open

    server = subprocess.Popen(command, start_new_session=True, env=os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"})
    try:
        wait_until_healthy(server, open_url, address)
        with open_url(request, timeout=60) as response:
            (choice,) = json.load(response)["choices"]
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    check(model, DOCUMENT, choice["token_ids"], choice["logprobs"]["token_logprobs"])
