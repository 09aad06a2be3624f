"""`vllm serve` with no word about deltafold, as a user starts it."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from checkpoints import log_probabilities, reference, text_for, trained
from serving import BOUND

# It ignores any proxy in the environment.
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_for(server, port):
    for _ in range(600):
        assert server.poll() is None, "the server has exited"
        try:
            return OPENER.open(f"http://127.0.0.1:{port}/health", timeout=5)
        except OSError:
            time.sleep(1)
    raise TimeoutError


def complete(port, prompt):
    body = {"prompt": prompt, "max_tokens": 64, "temperature": 0, "logprobs": 0}
    body = json.dumps(body | {"return_token_ids": True, "ignore_eos": True}).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/completions", body, headers)
    return json.load(OPENER.open(request, timeout=120))["choices"][0]


@pytest.mark.gpu
@pytest.mark.skipif("DELTAFOLD_MODEL" not in os.environ, reason="needs a tokenizer")
def test_concurrent_completions(tmp_path):
    folder, log = trained(tmp_path), tmp_path / "log"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder)]
    command += ["--host=127.0.0.1", f"--port={port}", "--max-num-seqs=16", "--max-model-len=4096"]
    command += ["--gpu-memory-utilization=0.02", f"--kv-cache-memory-bytes={1 << 30}"]
    del os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"]
    text = text_for(folder)
    prompts = [text[i % 4 * 200 :][: 1 + 40 * i] for i in range(32)]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            wait_for(server, port)
            with ThreadPoolExecutor(len(prompts)) as clients:
                answers = list(clients.map(lambda prompt: complete(port, prompt), prompts))
        finally:
            server.terminate()
            print(log.read_text())

    model, errors = reference(folder), []
    for prompt, answer in zip(prompts[::3], answers[::3], strict=True):
        tokens = answer["token_ids"]
        expected = log_probabilities(model, prompt, tokens)[range(len(tokens)), tokens]
        errors.append((expected - torch.tensor(answer["logprobs"]["token_logprobs"])).abs().mean())
    print(f"Mean error {sum(errors) / len(errors):.3g}. One answer: {answers[5]['text']!r}")
    assert all(len(answer["token_ids"]) == 64 for answer in answers)
    assert max(errors) < 3 * BOUND
    assert log.read_text().count("runs the GDN layers") == 1
