"""Real processes over gloo on loopback. Imports are slow, so one launch runs many jobs."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
TIMEOUT = 900


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def environment(folder, **more):
    settings = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": 1,
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": 1,
        "PREFTUNE_CACHE": folder / "cache",
        "PYTHONPATH": os.pathsep.join([str(HERE.parent), os.environ.get("PYTHONPATH", "")]),
    }
    return os.environ | {name: str(value) for name, value in (settings | more).items()}


def start(arguments, log, **variables):
    with log.open("w") as output:
        command = [sys.executable, *map(str, arguments)]
        return subprocess.Popen(command, env=environment(log.parent, **variables), stdout=output, stderr=output)


def start_ranks(count, arguments, folder):
    """As torchrun would, but with nobody to end the survivors when one fails."""
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": count}
    return [start(arguments, folder / f"rank-{rank}.log", RANK=rank, **group) for rank in range(count)]


def finish(processes, timeout=TIMEOUT):
    """The exit statuses. Whatever outlasts the timeout is killed, and fails the test."""
    deadline = time.monotonic() + timeout
    try:
        return [process.wait(max(deadline - time.monotonic(), 0)) for process in processes]
    finally:
        for process in processes:
            process.terminate()  # first, so that a torchrun takes its workers with it
        for process in processes:
            try:
                process.wait(40)
            except subprocess.TimeoutExpired:
                process.kill()


class Launch:
    """`jobs` maps a name to a function of worker.py and its arguments."""

    def __init__(self, count, jobs, folder):
        self.folder, self.count = folder, count
        folder.mkdir(parents=True)
        (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
        finish(start_ranks(count, ["-m", "parallel.worker", folder], folder))

    def results(self, name):
        """What the job returned on each rank."""
        files = [self.folder / f"{name}.{rank}.pt" for rank in range(self.count)]
        if not all(file.exists() for file in files):
            logs = (log.read_text()[-3000:] for log in sorted(self.folder.glob("rank-*.log")))
            pytest.fail(f"{name} did not finish:\n" + "\n".join(logs), pytrace=False)
        results = [torch.load(file) for file in files]
        for result in results:
            if "crash" in result:
                pytest.fail(result["crash"], pytrace=False)
        return results


def selected(request, fixture):
    """The cases that this pytest run asks of a fixture, so that `-k` launches only those."""
    items = (item for item in request.session.items if fixture in item.fixturenames)
    return {item.callspec.params["case"] if hasattr(item, "callspec") else item.name for item in items}
