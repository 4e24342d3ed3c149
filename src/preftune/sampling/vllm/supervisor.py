"""A program that runs a server, and ends it with all of its descendants when the run ends.

A run that gets SIGKILL cannot clean up, so this process does. It is run by its path, and imports nothing of preftune:
`python supervisor.py RUN_PID FOLDER COMMAND...`. It deletes FOLDER, and exits with the server's status.
"""

from __future__ import annotations

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

GRACE_SECONDS = 5
_POLL_SECONDS = 0.1
_PR_SET_CHILD_SUBREAPER = 36  # from Linux's prctl.h


def supervise(run_pid: int, folder: str, command: list[str]) -> int:
    """Run `command` until it exits, the run is gone, or a signal arrives. Return its exit status, as a shell would."""
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda received, _: signals.append(received))
    if sys.platform == "linux":  # the workers of a server that has crashed then become our children, and not init's
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        server = subprocess.Popen(command)
        # The end of a pipe would not show that the run is gone, since a process that it forked may hold the pipe open.
        while server.poll() is None and not signals and os.getppid() == run_pid:
            time.sleep(_POLL_SECONDS)
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(GRACE_SECONDS)
        server.kill()
        status = server.wait()
        return 128 - status if status < 0 else status
    finally:
        _kill_descendants()
        shutil.rmtree(folder, ignore_errors=True)


def _kill_descendants() -> None:
    deadline = time.monotonic() + GRACE_SECONDS
    while (left := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(left, _POLL_SECONDS)


if __name__ == "__main__":
    sys.exit(supervise(int(sys.argv[1]), sys.argv[2], sys.argv[3:]))
