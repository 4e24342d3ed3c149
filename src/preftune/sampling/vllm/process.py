"""One vLLM server's process: starting it, reaching it, explaining its failure, and stopping it."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from preftune.core.errors import Interrupted
from preftune.core.secrets import without_keys
from preftune.sampling.client import Client, ServerError
from preftune.sampling.config import SampleConfig
from preftune.sampling.vllm import supervisor

_POLL_SECONDS = 0.2
_QUIET_SECONDS = 1200  # without a line in the log, after which a start counts as stuck
_MOST_SOCKET_FOLDER_BYTES = 60  # a socket's whole path may have about 104
_QUOTED_LINES, _QUOTED_CHARACTERS = 5, 400
_EXCEPTION = re.compile(r"\b\w*(?:Error|Exception): .*|\berror: .*")


class ServerProcess:
    """A server that listens on a Unix socket, in a folder that only this user can enter.

    vLLM's routes for weights call any method of its workers, and its API key does not cover them. On a port of the
    loopback, every user of the machine could call them, and so could a web page in a browser there.
    """

    def __init__(self, command: Sequence[str], variables: Mapping[str, str], log_file: Path) -> None:
        self.log_file = log_file
        is_short = len(os.fsencode(tempfile.gettempdir())) <= _MOST_SOCKET_FOLDER_BYTES
        folder = tempfile.mkdtemp(prefix="preftune-", dir=None if is_short else "/tmp")
        self.socket = os.path.join(folder, "vllm.sock")
        command = [*command, "--uds", self.socket]
        try:
            log_file.parent.mkdir(parents=True, exist_ok=True)
            with log_file.open("ab", buffering=0) as file:
                file.write(f"$ {shlex.join(command)}\n".encode())
                self._log_start = file.tell()
                # In a session of its own, so that a signal to the run's process group leaves it to clean up.
                self._process = subprocess.Popen(
                    [sys.executable, "-P", supervisor.__file__, str(os.getpid()), folder, *command],
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=file,
                    env=variables,
                    start_new_session=True,
                )
        except OSError as error:
            shutil.rmtree(folder, ignore_errors=True)
            raise ServerError(f"Cannot start vLLM with its log in {log_file}: {error.strerror}.") from None
        self._finalizer = weakref.finalize(self, _stop, self._process, folder, os.getpid())

    def stop(self) -> None:
        """End the server and its descendants, and wait until they are gone."""
        self._finalizer()

    def wait_until_ready(self, must_stop: Callable[[], object]) -> None:
        """Return once the server answers. Raise `ServerError` if it exits first, or falls silent."""
        size, last_written = 0, time.monotonic()
        with self.connect() as http:
            while self._process.poll() is None:
                with suppress(_httpx().TransportError):
                    if http.get("http://localhost/health", timeout=5).status_code == 200:
                        return
                if reason := must_stop():
                    raise Interrupted(reason)
                if size != (size := self.log_file.stat().st_size):
                    last_written = time.monotonic()
                if time.monotonic() - last_written > _QUIET_SECONDS:
                    raise ServerError(f"vLLM did not start: it wrote nothing for {_QUIET_SECONDS} s. {self._said()}")
                time.sleep(_POLL_SECONDS)
        raise ServerError(f"vLLM did not start: it {self._ending()}. {self._said()}")

    def connect(self) -> Any:
        """Return a new HTTP client for the server's socket. It uses no proxy."""
        httpx = _httpx()
        # The server closes an idle connection after 5 s, and a request that is sent just then would be lost.
        limits = httpx.Limits(max_connections=None, keepalive_expiry=2)
        return httpx.Client(transport=httpx.HTTPTransport(uds=self.socket, limits=limits))

    def explain_failure(self, error: ServerError) -> str:
        """Return what to tell the user about a request that failed."""
        with suppress(subprocess.TimeoutExpired):  # its connections close a moment before it has exited
            self._process.wait(1)
        if self._process.returncode is None:
            return f"{error} {self._said()}"
        return f"vLLM {self._ending()} while the run needed it. {self._said()}"

    def _ending(self) -> str:
        status = self._process.returncode
        if status in (-signal.SIGKILL, 128 + signal.SIGKILL):
            return "was killed, as when the machine runs out of memory"
        return f"exited with status {status}"

    def _said(self) -> str:
        """Quote the log's exceptions, or else its end. The cause comes first, and later ones only point to it."""
        with self.log_file.open("rb") as file:
            file.seek(self._log_start)
            lines = [line.strip() for line in file.read().decode(errors="replace").splitlines() if line.strip()]
        raised = dict.fromkeys(
            found[0] for line in lines if "WARNING" not in line and (found := _EXCEPTION.search(line))
        )
        quoted = (list(raised) or lines)[-_QUOTED_LINES:]
        quotes = "".join(f"\n  {without_keys(line)[:_QUOTED_CHARACTERS]}" for line in quoted)
        return f"Its log, {self.log_file}, " + (f"says:{quotes}" if quotes else "is empty.")


class ProcessClient(Client):
    """A client whose errors say what became of the server's process."""

    def __init__(self, settings: SampleConfig, process: ServerProcess) -> None:
        super().__init__(settings.with_values(server="http://localhost/v1"), "sample", process.connect())
        self.name, self.fix_for_refusal = "vLLM", "Check sample.vllm.args."
        self._process = process

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with super()._explained():
                yield
        except ServerError as error:
            raise ServerError(self._process.explain_failure(error)) from None


def _httpx() -> Any:
    """Return the HTTP library that `openai` is built on, which is httpx or httpx2 depending on its version."""
    import openai  # slow to import

    return sys.modules[openai.DefaultHttpxClient.__mro__[1].__module__.partition(".")[0]]


def _stop(process: subprocess.Popen[bytes], folder: str, owner_pid: int) -> None:
    if os.getpid() != owner_pid:  # a forked process inherits the finalizer
        return
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(3 * supervisor.GRACE_SECONDS)
    with suppress(ProcessLookupError, PermissionError):  # something is left only if the supervisor itself was killed
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    shutil.rmtree(folder, ignore_errors=True)
