"""What a sampler is: prompts in, and token ids with the reason that they stopped out. One is local, one a server."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from preftune.core import world
from preftune.core.console import Advance, log, progress
from preftune.data.prompts import Prompt
from preftune.sampling.config import SampleConfig, as_list
from preftune.sampling.cut_off import CutOffWarning
from preftune.sampling.episodes.calls import is_storable
from preftune.sampling.episodes.environment import Environment
from preftune.sampling.episodes.episode import Episode
from preftune.sampling.journal import Journal, key_of
from preftune.sampling.sample import Sample
from preftune.sampling.stop_texts import StopTexts
from preftune.sampling.thinking import PROMPT_TAIL, ThoughtSplitter
from preftune.scoring.engine import Engine

_DECIDING = {"temperature", "top_p", "min_p", "max_tokens", "seed", "stop"}
_LEAD_TOKENS = 8


class Request(NamedTuple):
    """A prompt, with the numbers of the answers that are wanted for it."""

    prompt: Prompt
    numbers: Sequence[int] = (0,)  # of its answers. Each number has its own random stream


def split_evenly(requests: Sequence[Request], parts: int) -> list[list[Request]]:
    """Split requests into `parts` with equal numbers of answers. A prompt's answers part only at a border."""
    total, taken = sum(len(one.numbers) for one in requests), 0
    found: list[list[Request]] = [[] for _ in range(parts)]
    # Neighbours go to different parts, since a file may be sorted by length or by difficulty.
    for prompt, numbers in (one for first in range(parts) for one in requests[first::parts]):
        for part, own in groupby(enumerate(numbers, taken), key=lambda pair: pair[0] * parts // total):
            found[part].append(Request(prompt, [number for _, number in own]))
        taken += len(numbers)
    return found


# Takes a request's index, an answer's number, and the answer.
Deliver = Callable[[int, int, Sample], None]


class Weights(NamedTuple):
    """The weights to sample from: a version, and a function that loads their engine only when it is needed."""

    version: Any  # JSON values that tell these weights from any other
    engine: Callable[[], AbstractContextManager[Engine]] | None = None

    @classmethod
    def of(cls, engine: Engine, version: Any) -> Weights:
        """Return the weights of an engine that is already loaded."""
        return cls(version, lambda: nullcontext(engine))


@dataclass
class Sampler(ABC):
    """Turns prompts into answers, in this process or through a server."""

    settings: SampleConfig
    tokenizer: Any
    stops: Collection[int]
    continues: bool = False  # whether an answer goes on from the prompt's own text, with no template between them
    context: int | None = None
    must_stop: Callable[[], object] = lambda: None
    environment: Environment | None = None  # with one, each answer is an episode
    splitter: ThoughtSplitter | None = field(default=None, kw_only=True)  # by default, for the tokenizer's template
    # Whether an unfinished answer already shows what is wanted of it. Only the sampler in this process stops for that.
    until: Callable[[Prompt, Sample], bool] | None = field(default=None, kw_only=True)
    # Where the built-in decoder keeps answers that `max_tokens` cut off, by their prompt's key and their number. A copy
    # of this sampler with a higher limit, and otherwise the same settings and weights, goes on with them.
    unfinished: dict[tuple[int, int], Any] | None = field(default=None, kw_only=True)
    announce: Callable[[], object] = field(default=lambda: None, kw_only=True)  # called before anything is sampled

    def __post_init__(self) -> None:
        if self.splitter is None and self.tokenizer is not None:
            self.splitter = ThoughtSplitter(self.tokenizer, stops=self.stops)

    @property
    def stop_texts(self) -> StopTexts:
        """Return the texts that end an answer."""
        return StopTexts(as_list(self.settings.stop), self.tokenizer)

    @abstractmethod
    def using(self, weights: Weights) -> AbstractContextManager[Any]:
        """Take on these weights, and give the `model` that `sample` then gets. Every process calls it."""

    @abstractmethod
    def sample(self, model: Any, requests: Sequence[Request], deliver: Deliver, advance: Advance) -> None:
        """Generate the requested answers. It may call `deliver` from any thread, and `advance` only from this one."""

    def close(self) -> None:  # noqa: B027
        """Let go of what it holds outside this process."""

    def expect_resident(self, size: int) -> None:  # noqa: B027
        """Take note that the trainer will hold `size` bytes of its device between steps."""

    def share_of(self, requests: list[Request], share: slice) -> tuple[list[Request], int]:
        """Return this process's share of the requests, and the number of processes that share them."""
        return split_evenly(requests, share.step)[share.start], share.step

    def token_budget(self, prompt: Prompt) -> int:
        """Return the most tokens that an answer to this prompt may have."""
        most = self.settings.max_tokens
        return most if self.context is None else min(most, self.context - len(prompt.example.prompt))

    def identity(self, weights: Weights) -> Any:
        """Return JSON values for all that decides an answer, apart from its prompt and number, to key journals by."""
        played = [self.environment.identity] if self.environment else []
        settings = self.settings.model_dump(include=_DECIDING, exclude_none=True)
        return weights.version, settings, sorted(self.stops), *played

    def episode(self, prompt: Prompt) -> Episode:
        """Start an episode for a prompt."""
        assert self.environment is not None
        return Episode(self.environment, prompt, self.settings.max_tokens, self.context, self.stop_texts.texts)

    def try_out(self, prompts: Sequence[Prompt]) -> None:
        """Start each kind of environment once, so that a broken one fails before the long work starts."""
        if self.environment is not None:
            for prompt in {id(self.environment.kind_of(one)): one for one in reversed(prompts)}.values():
                episode = self.episode(prompt)
                episode.settle()
                episode.release()

    def answers(
        self,
        weights: Weights,
        requests: Sequence[Request],
        journal: Journal | None = None,
        title: str = "sampling",
        cut_off: CutOffWarning | None = None,
    ) -> list[list[Sample]]:
        """Return each prompt's answers in the order of their numbers. The processes sample those that the journal
        lacks.
        """
        identity, journal = key_of(self.identity(weights)), journal or Journal()

        def key(prompt: Prompt, number: int) -> str:
            return key_of(identity, prompt.key, number)

        lacking = [
            Request(one, [n for n in numbers if key(one, n) not in journal.entries]) for one, numbers in requests
        ]
        lacking = [one for one in lacking if one.numbers]
        total, missing = (sum(len(one.numbers) for one in part) for part in (requests, lacking))
        if 0 < missing < total and journal.path:
            log.info(f"{total - missing:,} of {total:,} answers are already in {journal.path}.")

        def sample_share(model: Any, advance: Advance, share: slice) -> dict[str, Any]:
            (own, processes), found = self.share_of(lacking, share), {}

            def deliver(index: int, number: int, sample: Sample) -> None:
                found[name := key(own[index].prompt, number)] = vars(sample)
                journal.add(name, vars(sample))
                if cut_off:
                    cut_off.add([sample], more_to_come=True)

            self.sample(model, own, deliver, lambda amount=1, status="": advance(amount * processes))
            return found

        if lacking:
            self.announce()
            # A batch's answers end together, so the first few say nothing of the time that is left.
            with self.using(weights) as model, progress(title, total, total - missing, estimates=False) as advance:
                for found in world.on_each(partial(sample_share, model, advance)):
                    journal.entries |= found
        if cut_off:
            cut_off.add([])

        def stored(prompt: Prompt, number: int) -> Sample:
            sample = Sample(**journal.entries[key(prompt, number)])
            return self.with_readings(prompt, sample) if sample.final_answer is None else sample

        return [[stored(prompt, n) for n in numbers] for prompt, numbers in requests]

    def decoded(self, prompt: Prompt, tokens: list[int], **known: Any) -> Sample:
        """Build a `Sample` from an answer's tokens."""
        has_stop_token = tokens[-1] in self.stops
        # Decoded alone, an answer can lose the space that parts it from the prompt's last word.
        lead = prompt.example.prompt[-_LEAD_TOKENS:].tolist() if self.continues else []
        text = self.tokenizer.decode(lead + tokens[: len(tokens) - has_stop_token])[len(self.tokenizer.decode(lead)) :]
        ended = has_stop_token or self.stop_texts.reached(tokens)
        return self.with_readings(prompt, Sample(tokens, text, ended, **known))

    def with_readings(self, prompt: Prompt, sample: Sample) -> Sample:
        """Add what judges read beside the text: the thought, the final answer, and the forms that TRL passes."""
        if self.splitter is None or sample.episode or not sample.tokens:
            return sample
        before, tokens = prompt.example.prompt[-PROMPT_TAIL:].tolist(), sample.tokens
        split, parsed = self.splitter.split(before, tokens), None
        said = tokens[: len(tokens) - (tokens[-1] in self.stops)]
        plain = self.tokenizer.decode(said, skip_special_tokens=True)
        if not split.thought and split.final_answer == sample.text.lstrip():
            split = replace(split, final_answer=sample.text)  # with the space that decoding alone has lost
        if getattr(self.tokenizer, "response_template", None):
            with suppress(Exception):  # it raises whatever malformed text leads to, and TRL then passes the text
                message = self.tokenizer.parse_response(tokens, prefix=before, tools=prompt.form.get("tools"))
                message["content"] = (message.get("content") or "").removesuffix(self.tokenizer.eos_token or "")
                parsed = message if is_storable(message) else None
        return replace(sample, **vars(split), plain_text=None if plain == sample.text else plain, parsed=parsed)
