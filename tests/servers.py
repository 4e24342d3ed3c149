"""Servers on the loopback: a mock whose replies a test scripts, and the real `transformers serve`."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(*texts, reason="stop"):
    return {"choices": [{"text": text, "finish_reason": reason} for text in texts]}


def chat(*texts, reason="stop"):
    return {"choices": [{"message": {"content": text}, "finish_reason": reason} for text in texts]}


class Mock(ThreadingHTTPServer):
    """`reply(path, body)` gives the content, or a status and the content."""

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


@contextmanager
def transformers_serve(folder):
    """Its address. It is tied to no model, and sees an empty hub cache."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "transformers.cli.transformers",
        "serve",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    env, log = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(folder)}, folder / "serve.log"
    with (
        log.open("w") as file,
        subprocess.Popen([*command, "--device", "cpu"], env=env, stdout=file, stderr=file) as server,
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
