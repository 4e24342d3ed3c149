"""Mocks of the servers that a run starts, behind the program in vllm_stand_in.py."""

import json
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

import psutil
from receiving import ReceivingVllm


class SleepingVllm(ReceivingVllm):
    """As on a GPU, it can do nothing while it sleeps."""

    asleep, max_length = False, 1024
    _loading = threading.Lock()  # transformers cannot load two models in two threads at once

    def _list(self):
        super()._list()
        self.pages["/v1/models"]["data"][0]["max_model_len"] = self.max_length
        self.pages["/health"] = {}

    def _reply(self, path, body):
        if path in ("/sleep?level=1", "/wake_up"):
            self.asleep = path != "/wake_up"
            return {}
        if self.asleep:
            return 500, {"error": "asleep"}
        with self._loading if path in ("/collective_rpc", "/v1/load_lora_adapter") else nullcontext():
            return super()._reply(path, body | {"model": "m"} if body.get("model") == "policy" else body)

    @property
    def answered(self):
        return [body for path, body in self.posts if path == "/v1/completions" and "seed" in body]


class StandIns:
    def __init__(self, mocks, folder):
        self.mocks, self.folder = mocks, folder
        ports = ",".join(str(mock.server_port) for mock in mocks)
        self.command = [sys.executable, str(Path(__file__).with_name("vllm_stand_in.py")), str(folder), ports]

    def sample(self, args=(), devices=(), **keys):
        vllm = {"command": self.command, "args": list(args), "devices": list(devices)}
        return {"engine": "vllm", "vllm": vllm, "count": 4, "max_tokens": 4, "retries": 0} | keys

    @property
    def started(self):
        return [json.loads(file.read_text()) for file in sorted(self.folder.glob("*.json"))]

    def left(self, seconds=0):
        return still_running([pid for one in self.started for pid in one["pids"]], seconds)


@contextmanager
def stand_ins(model, folder, count=1):
    folder.mkdir()
    with ExitStack() as stack:
        yield StandIns([stack.enter_context(SleepingVllm(model)) for _ in range(count)], folder)


def still_running(pids, seconds=0):
    """Those of the processes that have not ended after so many seconds."""

    def runs(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while (left := list(filter(runs, pids))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return left
