"""`python -m module` without the seconds of imports: each process is a fork of a server that has run nothing else."""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])),
}
PRELOADED = [
    "tiny",
    "peft",
    "peft.tuners.lora.bnb",
    "preftune.commands.train.program",
    "torch.distributed.checkpoint",
    "torch.distributed.run",
    "transformers.models.llama.modeling_llama",
]


class Server:
    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen([sys.executable, "-m", "forks"], env=os.environ | ENVIRONMENT, **pipes)
        atexit.register(self._process.communicate)  # it leaves when its input closes

    def ask(self, **request):
        print(json.dumps(request, default=str), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        assert answer, "the fork server has gone"
        return json.loads(answer)


@functools.cache
def servers():
    """Two, since forks of one would hash strings alike, and hide code that depends on the order of a set."""
    return Server(), Server()


class Fork:
    """Its output goes to the file `log`. Forks whose `index` differs by one come from different servers."""

    def __init__(self, module, arguments, log, index=0, **variables):
        self.log, self.status, self._server = log, None, servers()[index % 2]
        variables = {"PREFTUNE_CACHE": log.parent / "cache"} | variables
        self._pid = self._server.ask(module=module, arguments=arguments, log=log, variables=variables, cwd=log.parent)

    def running(self):
        if self.status is None:
            self.status = self._server.ask(status_of=self._pid)
        return self.status is None

    def send(self, number):
        if self.running():
            os.kill(self._pid, number)


def ended(forks, seconds):
    deadline = time.monotonic() + seconds
    while any(fork.running() for fork in forks):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.03)
    return True


def stop(forks):
    for number in (signal.SIGTERM, signal.SIGKILL):  # gently first, so that a torchrun takes its workers with it
        for fork in forks:
            fork.send(number)
        ended(forks, 40)


def finish(forks, timeout=900):
    """The exit statuses. Whatever outlasts the timeout is killed, and fails the test."""
    try:
        assert ended(forks, timeout), [fork.log.read_text()[-3000:] for fork in forks]
    finally:
        stop(forks)
    return [fork.status for fork in forks]


def preload():
    gc.disable()
    with contextlib.redirect_stdout(sys.stderr):
        for name in PRELOADED:
            with contextlib.suppress(ImportError):  # a fork that needs it will say so
                importlib.import_module(name)
    # transformers compiles thousands of patterns when it first loads a model.
    importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
    gc.freeze()
    gc.set_threshold(100_000)
    gc.enable()


def serve():
    """Returns only in a fork, with its request."""
    for line in sys.stdin:
        request = json.loads(line)
        if "status_of" in request:
            pid, status = os.waitpid(request["status_of"], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if pid else None
        elif (answer := os.fork()) == 0:
            return request
        print(json.dumps(answer), flush=True)
    os._exit(0)


def run(module, arguments, log, variables, cwd):
    with open(os.devnull) as nothing, open(log, "w") as output:
        for descriptor, file in enumerate([nothing, output, output]):
            os.dup2(file.fileno(), descriptor)
    os.chdir(cwd)
    os.environ.update({name: str(value) for name, value in variables.items()})
    # As in a new process, no two start with the same random state.
    sys.modules["torch"].seed()
    sys.modules["numpy"].random.seed()
    if hasattr(os, "SCHED_BATCH"):
        # On a busy core, gloo's reader otherwise preempts the thread whose lock it needs, and spins.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    sys.argv[1:] = map(str, arguments)
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    preload()
    run(**serve())
