"""A program in place of `vllm serve`. It starts fast, and passes its socket's connections on to a mock in the test.

`python vllm_stand_in.py FOLDER PORTS MODEL FLAG...`. The nth to start takes the nth port, and describes itself in
FOLDER/n.json. Like vLLM, it has a worker. That one ignores SIGTERM, and has left the process group.
"""

import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from itertools import count

WORKER = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); print(flush=True); time.sleep(300)"


def pass_on(source, target):
    with suppress(OSError):
        while data := source.recv(2**16):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


def main(folder, ports, *arguments):
    worker = subprocess.Popen([sys.executable, "-c", WORKER], start_new_session=True, stdout=subprocess.PIPE)
    worker.stdout.readline()
    described = {"pids": [os.getppid(), os.getpid(), worker.pid], "arguments": arguments, "variables": dict(os.environ)}
    for number in count():
        with suppress(FileExistsError), open(f"{folder}/{number}.json", "x") as file:
            json.dump(described, file)
            break
    print("stand-in starting", flush=True)
    if "--fail" in arguments:
        print("(EngineCore) ERROR [core.py:9] ValueError: No available memory for the cache blocks")
        print(*(f"(APIServer) frame {n}" for n in range(40)), sep="\n")
        sys.exit("RuntimeError: Engine core initialization failed. See root cause above.")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(arguments[arguments.index("--uds") + 1])
        listener.listen(256)
        ports = ports.split(",")
        while True:
            ends = listener.accept()[0], socket.create_connection(("127.0.0.1", int(ports[number % len(ports)])))
            for source, target in (ends, ends[::-1]):
                threading.Thread(target=pass_on, args=(source, target), daemon=True).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
