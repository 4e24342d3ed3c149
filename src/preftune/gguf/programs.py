"""llama.cpp's converter, quantiser and server: finding them, and running them."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from preftune.core.console import log
from preftune.core.errors import InputError, RunError, did_you_mean

SLOTS = 4  # requests that the server takes at a time
FLOATS = {"f16": "fp16", "bf16": "bf16", "f32": "fp32"}  # llama.cpp's names, and ours
_CONVERTER = "convert_hf_to_gguf.py"
_NEED_IMPORTANCES = "iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "iq3_xxs", "iq3_xs", "q2_k_s"
_INSTALL = (
    "Install llama.cpp with `conda install -c conda-forge llama.cpp=8646` (later packages lack the converter), or set "
    "PREFTUNE_LLAMA_CPP to a checkout that you have built."
)
_STARTING_SECONDS, _STOPPING_SECONDS = 1800, 10


def gguf_type(dtype: str) -> str | None:
    """Return llama.cpp's name for a `--dtype`, or None if it does not look like a GGUF type."""
    name = dtype.lower()
    return name.removeprefix("gguf-") if re.fullmatch(r"gguf-\w+|(i?q|tq|mxfp|nvfp)\d\w*", name) else None


def _program(name: str) -> str:
    folders = os.environ.get("PATH", "").split(os.pathsep)
    if root := os.path.expanduser(os.environ.get("PREFTUNE_LLAMA_CPP", "")):
        folders = [root, os.path.join(root, "bin"), os.path.join(root, "build", "bin")]
    found = shutil.which(name, path=os.pathsep.join(folders))
    if name == _CONVERTER:  # which our own Python runs, so it need not be executable
        found = next((path for one in folders if one and os.path.isfile(path := os.path.join(one, name))), None)
    if found is None:
        raise InputError(
            f"GGUF needs llama.cpp's {name}, which is not {f'in {root}' if root else 'on PATH'}. {_INSTALL}"
        )
    return found


@dataclass(frozen=True)
class Converter:
    """Runs llama.cpp's converter and quantiser."""

    script: str
    quantizer: str

    @classmethod
    def find(cls) -> Converter:
        """Look for llama.cpp's programs, and raise `InputError` if they or their Python packages are missing."""
        found = cls(_program(_CONVERTER), _program("llama-quantize"))
        if not all(map(importlib.util.find_spec, ("gguf", "sentencepiece"))):
            raise InputError(
                "llama.cpp's converter needs two packages. Install them with `pip install gguf sentencepiece`."
            )
        return found

    @cached_property
    def types(self) -> dict[str, int]:
        """Return the types that the quantiser offers, each with the number that a GGUF header has for it."""
        said = subprocess.run([self.quantizer, "--help"], capture_output=True, text=True, errors="replace", check=False)
        listed = re.findall(r"^ *(\d+) +or +(\w+) *:", said.stdout + said.stderr, re.MULTILINE)
        if not listed:
            raise InputError(f"{self.quantizer} does not run: {_last_line(said.stderr)}. {_INSTALL}")
        return {name.lower(): int(number) for number, name in listed}

    def check_type(self, kind: str) -> None:
        """Raise `InputError` if llama.cpp lacks this type, or needs an importance matrix for it."""
        if kind in _NEED_IMPORTANCES:
            raise InputError(
                f"{kind} needs an importance matrix. Export with --dtype gguf-f16, run llama-imatrix and "
                "llama-quantize on that, and judge the result with `preftune eval`."
            )
        if kind not in self.types:
            raise InputError(f"--dtype: llama.cpp has no type {kind}. {did_you_mean(kind, self.types)}")

    def type_of(self, file: Path) -> str:
        """Read a GGUF file's type from its header."""
        from gguf import GGUFReader

        try:
            number = GGUFReader(file).fields["general.file_type"].contents()
            return {number: name for name, number in self.types.items()}[number]
        except (OSError, ValueError, LookupError):
            raise InputError(f"{file} is no GGUF file of a type that llama.cpp knows. Export it again.") from None

    def convert(self, model: Path, dtype: str, kind: str, out: Path, other_stops: Collection[int] = ()) -> None:
        """Convert a Hugging Face folder in `dtype` to a GGUF file of type `kind`.

        `other_stops` are tokens that end an answer, beside the tokenizer's own.
        """
        log.info(f"Converting to {kind} with llama.cpp.")
        whole, outtype = out.with_suffix(".unquantized"), {ours: theirs for theirs, ours in FLOATS.items()}[dtype]
        stops = [
            f"tokenizer.ggml.{role}_token_id=int:{token}"
            for role, token in zip(("eot", "eom"), other_stops, strict=False)
        ]
        naming = ["--model-name", out.stem]
        try:
            _run(_CONVERTER, sys.executable, self.script, model, "--outfile", whole, "--outtype", outtype, *naming)
            overrides = [part for stop in stops for part in ("--override-kv", stop)]
            _run("llama-quantize", self.quantizer, *overrides, whole, out, kind.upper())
        finally:
            whole.unlink(missing_ok=True)


def _run(name: str, *command: object) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise RunError(
            f"llama.cpp's {name} failed: {_last_line(done.stderr)}. Check that there is room on the disk, and that "
            "this llama.cpp knows the model's architecture and tokenizer."
        )


def _last_line(text: str) -> str:
    return (text.strip().splitlines() or ["it said nothing"])[-1][:300].rstrip(".")


def find_server() -> str:
    """Return the path of llama-server, or raise `InputError`."""
    return _program("llama-server")


@contextmanager
def serving(file: Path, context: int, threads: int) -> Iterator[str]:
    """Start llama-server on the loopback, with `context` tokens for each request, and yield its address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = {"-m": file.absolute(), "--host": "127.0.0.1", "--port": port, "-np": SLOTS, "-c": SLOTS * context}
    options |= {"-t": threads, "--cache-ram": 0}
    command = [find_server(), *(str(part) for option in options.items() for part in option)]
    # Those variables set options, such as another model or a key.
    own = {name: value for name, value in os.environ.items() if not name.startswith(("LLAMA_ARG_", "LLAMA_API_"))}
    address, direct = f"http://127.0.0.1:{port}", urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with tempfile.TemporaryFile() as output:
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=own)
        try:
            deadline = time.monotonic() + _STARTING_SECONDS
            while server.poll() is None and time.monotonic() < deadline:
                with suppress(OSError), direct.open(f"{address}/health", timeout=5):
                    break
                time.sleep(0.1)
            else:
                output.seek(0)
                lines = output.read().decode(errors="replace").splitlines()
                said = next((line for line in lines if "error" in line.lower()), "\n".join(lines))
                raise RunError(
                    f"llama-server cannot load {file}: {_last_line(said)}. Check that it is a whole GGUF file."
                )
            yield f"{address}/v1"
        finally:
            server.terminate()
            try:
                server.wait(_STOPPING_SECONDS)
            except subprocess.TimeoutExpired:
                server.kill()
                server.wait()
