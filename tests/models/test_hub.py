"""The Hub's own reason reaches the user. The Hub here is a server of the test's, on the loopback."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from preftune import InputError
from preftune.models.config import ModelConfig
from preftune.models.source import find_model

ANSWERS = {
    "gated": (403, "GatedRepo", r"org/gated is gated\. Ask for access .* `hf auth login`"),
    "revision": (404, "RevisionNotFound", r"has no branch, tag or commit 'v2'\. Correct model\.revision"),
    "absent": (401, "RepoNotFound", r"found no model at 'org/absent'.*Check the spelling"),
    "empty": (404, "EntryNotFound", r"there is no config\.json there"),
    "forbidden": (403, "", r"did not give its config\.json: .*403"),
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, code, _ = next(answer for name, answer in ANSWERS.items() if f"org/{name}" in self.path)
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield
        server.shutdown()


@pytest.mark.parametrize("name", ANSWERS)
def test_each_refusal_is_told_apart(name):
    with pytest.raises(InputError, match=ANSWERS[name][2]):
        find_model(ModelConfig(path=f"org/{name}", revision="v2"))


def test_offline_mode_is_named(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"not in the cache\. Unset HF_HUB_OFFLINE"):
        find_model(ModelConfig(path="org/gated"))


def test_an_adapters_gated_base_is_named(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "org/gated"}')
    with pytest.raises(InputError, match="org/gated is gated"):
        find_model(ModelConfig(path=str(tmp_path)))
