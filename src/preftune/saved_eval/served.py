"""The two sides of `preftune eval`, where they are GGUF files or servers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from preftune.config import Config, load_config
from preftune.core.errors import InputError
from preftune.core.section import parse_section
from preftune.core.types import Example
from preftune.evaluation.held_out import HeldOut
from preftune.evaluation.history import History
from preftune.evaluation.subject import Subject
from preftune.folders.stored_runs import as_recorded
from preftune.gguf.models import context_for, converted, served
from preftune.gguf.programs import Converter, find_server
from preftune.models.source import ModelSource, find_model, load_tokenizer
from preftune.sampling.client import Client
from preftune.sampling.config import SampleConfig
from preftune.sampling.episodes.environment import Environment
from preftune.sampling.sampler import Sampler, Weights
from preftune.saved_eval.inputs import starting_model
from preftune.setup.comparing import OneAtATime
from preftune.setup.sampling import THINKING_TOKENS, plain_sampler, thought_splitter

Served = Path | dict[str, Any]  # a GGUF file, or the `sample` keys of a server


def is_served(name: Any) -> bool:
    """Return whether a model's name is a server's address or a GGUF file."""
    return isinstance(name, str) and (_is_address(name) or _gguf_file(name) is not None)


def _is_address(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def _gguf_file(name: str) -> Path | None:
    """Return the GGUF file that `name` is, or the only one in the folder that it names, or None."""
    path = Path(name).expanduser()
    if path.is_dir():
        files = [] if any(path.glob("*.safetensors")) else list(path.glob("*.gguf"))
        return files[0] if len(files) == 1 else None
    return path if path.suffix.lower() == ".gguf" else None


class ServedPair:
    """The starting and the tuned model, each a server or a GGUF file.

    `source` stands for both models where the data is read, and its weights are never loaded.
    """

    def __init__(self, asked: Config, config: Config, history: History | None, reference: Any) -> None:
        name = asked.model.path or ""
        if not is_served(name) or (_is_address(name) and not is_served(reference)):
            raise InputError(
                "A server rounds in its own way, which can outweigh the tuning, so both sides must be served. "
                "Give --model and --reference each an address or a GGUF file."
            )
        own = asked.model.model_dump(include={"imports", "trust_remote_code", "allow_pickle"})
        loading = config.model.model_copy(update=own | {"revision": None, "compile": False, "recompute": False})
        self.tuned, self._quantize = _side(name, "--model"), None
        self.start: Served | ModelSource  # the latter is converted to GGUF
        if is_served(reference):
            self.start = _side(reference, "--reference")
        elif reference is not None:
            path, loaded = (reference, None) if isinstance(reference, str) else (None, reference)
            self.start = find_model(loading.model_copy(update={"path": path}), loaded, "--reference")
        else:
            assert history is not None
            trained = load_config(history.folder.config_file).model.model_dump(include={"path", "revision"})
            self.start, self._quantize = (
                starting_model(history, loading.model_copy(update=trained)),
                config.lora.quantize,
            )
        if history is not None:
            base = history.folder.base_files
            files = loading.model_copy(update={"path": str(base), "tokenizer": str(base / "tokenizer")})
            self.source = as_recorded(find_model(files), history.record)
        elif isinstance(self.start, ModelSource):
            self.source = self.start
        elif asked.model.tokenizer:
            self.source = find_model(loading.model_copy(update={"path": asked.model.tokenizer}), key="model.tokenizer")
        else:
            raise InputError(
                "Prompts are sent as tokens. Name the run, or set model.tokenizer to the start's Hugging Face folder."
            )
        self.tokenizer = load_tokenizer(self.source)
        if isinstance(self.start, ModelSource):
            assert isinstance(self.tuned, Path)
            self._converter = Converter.find()
            self._kind = self._converter.type_of(self.tuned)
            try:
                self._converter.check_type(self._kind)
            except InputError:
                raise InputError(
                    f"Quantise the starting model to {self._kind} too, and name it as --reference."
                ) from None

    @contextmanager
    def subjects(
        self, config: Config, held_out: HeldOut, max_tokens: int, environment: Environment | None
    ) -> Iterator[tuple[Subject, Subject]]:
        """Give the start and the tuned model. A GGUF file is served while it is needed, and one at a time."""
        with ExitStack() as stack:
            start = self.start
            if isinstance(start, ModelSource):
                start = stack.enter_context(
                    converted(self._converter, start, self.tokenizer, self._kind, self._quantize)
                )
            examples = held_out.examples or held_out.prompts
            yield stack.enter_context(
                served_subjects(
                    [start, self.tuned], config, self.source, self.tokenizer, examples, max_tokens, environment
                )
            )


@contextmanager
def served_subjects(
    sides: Sequence[Served],
    config: Config,
    source: ModelSource,
    tokenizer: Any,
    examples: Sequence[Example],
    max_tokens: int = 0,
    environment: Environment | None = None,
) -> Iterator[tuple[Subject, Subject]]:
    """Give a subject for each GGUF file or server. A file's context holds any of `examples` and `max_tokens` more."""
    splitter = thought_splitter(config.data, source, tokenizer)
    thinks = any(splitter.expects_thought(example.prompt.tolist()) for example in examples[:1])
    context = context_for(source, examples, max(max_tokens, THINKING_TOKENS if thinks else 0))

    @contextmanager
    def sampler_of(side: Served) -> Iterator[Sampler]:
        with served(side, context) if isinstance(side, Path) else nullcontext(side) as keys:
            sampler = plain_sampler(config, source, tokenizer, environment=environment, **keys)
            yield replace(sampler, context=context) if isinstance(side, Path) else sampler

    with OneAtATime() as memory:
        start, tuned = (
            Subject(partial(memory.get, number, partial(sampler_of, side)), Weights(number), release=memory.close)
            for number, side in enumerate(sides)
        )
        yield start, tuned


def _side(name: str, flag: str) -> Served:
    if not _is_address(name):
        if (file := _gguf_file(name)) is None or not file.is_file():
            raise InputError(f"{flag}: {name} does not exist. Check the path.")
        find_server()
        return file
    address, _, model = name.partition("#")
    try:
        client = Client(parse_section(SampleConfig, {"server": address}), "sample")
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None
    offered = list(client.models())
    if not model and len(offered) != 1:
        listed = client.quoted(", ".join(offered)) or "none"
        raise InputError(f"{flag}: say which model, as in {address}#NAME. The server lists: {listed}.")
    return {"server": address, "server_model": model or offered[0]}
