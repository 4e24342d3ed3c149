"""Real processes over gloo on loopback. One launch runs many jobs."""

import json
import socket

import pytest
import torch
from forks import Fork, finish


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def start_ranks(count, module, arguments, folder):
    """As torchrun would, but with nobody to end the survivors when one fails."""
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": count}
    return [Fork(module, arguments, folder / f"rank-{rank}.log", rank, RANK=rank, **group) for rank in range(count)]


class Launch:
    """`jobs` maps a name to a function of worker.py and its arguments."""

    def __init__(self, count, jobs, folder):
        self.folder, self.count = folder, count
        folder.mkdir(parents=True)
        (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
        finish(start_ranks(count, "parallel.worker", [folder], folder))

    def results(self, name, may_fall_back=()):
        """What the job returned on each rank. Any other kind of fallback fails the test."""
        files = [self.folder / f"{name}.{rank}.pt" for rank in range(self.count)]
        if not all(file.exists() for file in files):
            logs = (log.read_text()[-3000:] for log in sorted(self.folder.glob("rank-*.log")))
            pytest.fail(f"{name} did not finish:\n" + "\n".join(logs), pytrace=False)
        results = [torch.load(file) for file in files]
        for result in results:
            if "crash" in result:
                pytest.fail(result["crash"], pytrace=False)
            fallbacks = result.pop("fallbacks")
            assert fallbacks.keys() <= set(may_fall_back), fallbacks
        return results


def selected(request, fixture):
    """The cases that this pytest run asks of a fixture, so that `-k` launches only those."""
    items = (item for item in request.session.items if fixture in item.fixturenames)
    return {item.callspec.params["case"] if hasattr(item, "callspec") else item.name for item in items}
