"""Servers on the loopback: a mock whose replies a test scripts, and the real `transformers serve`."""

import copy
import json
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import peft
import torch
import transformers
from runs import weights_in


def completion(*texts, reason="stop"):
    return {"choices": [{"text": text, "finish_reason": reason} for text in texts]}


def chat(*texts, reason="stop"):
    return {"choices": [{"message": {"content": text}, "finish_reason": reason} for text in texts]}


class Mock(ThreadingHTTPServer):
    """`reply(path, body)` gives the content, or a status and the content."""

    request_queue_size = 256

    def __init__(self, reply, owner="someone", routes=()):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.reply, self.posts, self.keys, self.heard = reply, [], set(), ""
        self.pages = {"/v1/models": {"data": [{"id": "m", "owned_by": owner}]}}
        if routes:
            self.pages["/openapi.json"] = {"paths": {route: {} for route in routes}}
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.heard += str(self.headers)
        self._send(self.server.pages.get(self.path, (404, {})))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.posts.append((self.path, body))
        self.server.keys.add(self.headers["Authorization"])
        self.server.heard += str(self.headers)
        self._send(self.server.reply(self.path, body))

    def _send(self, reply):
        status, content = reply if isinstance(reply, tuple) else (200, reply)
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        with suppress(ConnectionError):  # the client may have given up
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.send_header("Retry-After", "0.01")
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass


def transformers_serve(folder):
    """It is tied to no model, and sees an empty hub cache."""
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", "--device", "cpu"]
    return running(command, folder, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(folder))


@contextmanager
def running(command, folder, **variables):
    """A server's address, once it is ready."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command, log = [*command, "--host", "127.0.0.1", "--port", str(port)], folder / "serve.log"
    with (
        log.open("w") as file,
        subprocess.Popen(command, env=os.environ | variables, stdout=file, stderr=file) as server,
    ):
        try:
            deadline = time.monotonic() + 180
            while True:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
                    break
                assert server.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


class TinyVllm(Mock):
    """vLLM's routes over a real model. `faults` may hold `ignores_reloads`, `raw_logprobs` and `down`.

    As vLLM on a CPU, it keeps its old head where the files leave a tied one out.
    """

    def __init__(self, folder, kind="vllm", dtype="auto"):
        self._load = partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=dtype)
        sglang = ["/update_weights_from_disk"]
        super().__init__(self._reply, kind, ["/collective_rpc", "/v1/load_lora_adapter"] if kind == "vllm" else sglang)
        self.pages["/server_info"] = {"vllm_config": "device_config=cpu" * (kind == "vllm")}
        self.folder, self.faults, self._lock = folder, set(), threading.Lock()
        self.restart()

    def restart(self):
        self.models = {"m": self._load(self.folder)}
        self._list()

    def _list(self):
        owner = self.pages["/v1/models"]["data"][0]["owned_by"]
        self.pages["/v1/models"] = {"data": [{"id": name, "owned_by": owner} for name in self.models]}

    def _reply(self, path, body):
        with self._lock, torch.no_grad():
            if "down" in self.faults:
                return 503, {}
            if path == "/v1/completions":
                return self._as_vllm(body) if body["model"] in self.models else (404, {"error": "no such model"})
            if path == "/generate":
                return self._as_sglang(body)
            if path == "/v1/load_lora_adapter":
                if peft.PeftConfig.from_pretrained(body["lora_path"]).r > 16:
                    return 500, {"error": "LoRA rank is greater than max_lora_rank 16"}
                base = self._load(self.folder)
                self.models[body["lora_name"]] = peft.PeftModel.from_pretrained(base, body["lora_path"])
            elif path == "/v1/unload_lora_adapter":
                del self.models[body["lora_name"]]
            elif path != "/reset_prefix_cache" and "ignores_reloads" not in self.faults:
                folder = body.get("model_path") or body["kwargs"]["weights_path"]
                self._reload(folder, keeps_head=path == "/collective_rpc")
            self._list()
            return {"success": True}

    def _reload(self, folder, keeps_head):
        model = copy.deepcopy(self._load(folder))
        if keeps_head:
            head = weights_in(Path(folder)).get("lm_head.weight", self.models["m"].lm_head.weight)
            model.lm_head.weight = torch.nn.Parameter(head.clone())
        self.models["m"] = model

    def _as_vllm(self, body):
        ids, model = body["prompt"], self.models[body["model"]]
        given = [{str(token): {"logprob": logp}} for token, logp in zip(ids[1:], _logps(model, ids), strict=True)]
        tokens, logps = self._sampled(model, ids, body["max_tokens"], body.get("seed", 0), body)
        choice = {"token_ids": tokens, "logprobs": {"token_logprobs": logps}, "prompt_logprobs": [None, *given]}
        return {"choices": [choice]}

    def _as_sglang(self, body):
        ids, model, own = body["input_ids"], self.models["m"], body["sampling_params"]
        tokens, logps = self._sampled(model, ids, own["max_new_tokens"], own.get("sampling_seed", 0), own)
        sides = {"input": zip([None, *_logps(model, ids)], ids, strict=True), "output": zip(logps, tokens, strict=True)}
        return {"meta_info": {f"{side}_token_logprobs": [[*one, None] for one in own] for side, own in sides.items()}}

    def _sampled(self, model, ids, most, seed, settings):
        tokens, logps, stream = [], [], torch.Generator().manual_seed(seed)
        while len(tokens) < most and not set(tokens[-1:]) & set(settings.get("stop_token_ids", ())):
            logits = model(torch.tensor([ids + tokens])).logits[0, -1].float()
            own = logits / (settings.get("temperature", 1) or 1e-6)
            own = own.masked_fill(own.softmax(0) < settings.get("min_p", 0) * own.softmax(0).max(), -torch.inf)
            tokens.append(int(torch.multinomial(own.softmax(0), 1, generator=stream)))
            logps.append((logits if "raw_logprobs" in self.faults else own).log_softmax(0)[tokens[-1]].item())
        return tokens, logps


def _logps(model, ids):
    return model(torch.tensor([ids])).logits[0, :-1].float().log_softmax(1)[range(len(ids) - 1), ids[1:]].tolist()
