"""The sampler that asks the run's own vLLM servers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from itertools import chain, zip_longest
from typing import Any

from preftune.core import world
from preftune.core.console import Advance, log
from preftune.core.errors import InputError
from preftune.sampling.client import ServerError
from preftune.sampling.local import LocalSampler
from preftune.sampling.sampler import Deliver, Request, Sampler, Weights, split_evenly
from preftune.sampling.server import AnswerRequest, RemoteSampler, ServerSampler
from preftune.sampling.vllm.servers import Servers


@dataclass(kw_only=True)
class VllmSampler(RemoteSampler):
    """Samples through servers that start at the first use, so that planning a run starts none."""

    servers: Servers  # shared with the copies that `replace` makes of this sampler
    may_fall_back: bool = False  # whether the built-in decoder takes over if vLLM cannot start

    @property
    def _common(self) -> dict[str, Any]:
        return {one.name: getattr(self, one.name) for one in fields(Sampler)}

    def identity(self, weights: Weights) -> Any:
        """Return what decides an answer. vLLM draws other random numbers from a seed than the built-in decoder."""
        return "vllm", super().identity(weights)

    def expect_resident(self, size: int) -> None:
        """Set how many bytes of each shared GPU to leave to the trainer."""
        self.servers.resident = size

    @contextmanager
    def using(self, weights: Weights) -> Iterator[Any]:
        """Wake the servers with these weights, and put them to sleep afterwards if they share the trainer's GPUs."""
        wait(self._ahead)  # new weights must not arrive in the middle of an answer
        if not self._serve(weights):
            with LocalSampler(**self._common).using(weights) as engine:
                yield engine
            return
        try:
            yield self.servers.model
        except BaseException:
            with suppress(InputError, ServerError):  # a run that is stopping still needs memory to save
                self.servers.sleep()
            raise
        world.on_each(lambda _: self.servers.sleep())

    def _serve(self, weights: Weights) -> bool:
        servers = self.servers
        if not servers.has_failed:
            try:
                servers.serve(weights, self.must_stop)
            except (InputError, ServerError) as error:
                if servers.has_started or not self.may_fall_back:
                    raise
                self.fall_back(f"vLLM failed. {error}")
        return not servers.has_failed

    def fall_back(self, reason: str) -> None:
        """Sample with the built-in decoder from now on, and warn with the reason."""
        self.servers.has_failed = True
        log.warning(f"Sampling with the built-in decoder, which is slower, since {reason}")

    def close(self) -> None:
        """Stop the servers. Requests that are under way are not waited for."""
        self.servers.close()

    def share_of(self, requests: list[Request], share: slice) -> tuple[list[Request], int]:
        """Return the requests for this process's servers, and the number of processes that have servers."""
        if self.servers.has_failed:
            return super().share_of(requests, share)
        ranks = sorted({placement.rank for placement in self.servers.placements})
        return split_evenly(requests, len(ranks))[ranks.index(share.start)] if share.start in ranks else [], len(ranks)

    def sample(self, model: Any, requests: Sequence[Request], deliver: Deliver, advance: Advance) -> None:
        """Give each of this process's servers an equal run of the answers, so that it computes few prompts."""
        if self.servers.has_failed:
            LocalSampler(**self._common).sample(model, requests, deliver, advance)
            return
        if not requests:
            return
        common: dict[str, Any] = self._common | {"context": self._context_for(requests)}
        askers = [ServerSampler(**common, protocol=one.protocol, model=model) for one in self.servers.own]
        jobs = [(index, one.prompt, number) for index, one in enumerate(requests) for number in one.numbers]
        runs = [
            [(asker, job) for job in jobs[len(jobs) * n // len(askers) : len(jobs) * (n + 1) // len(askers)]]
            for n, asker in enumerate(askers)
        ]

        def ask(task: tuple[ServerSampler, AnswerRequest]) -> None:
            asker, (index, prompt, number) = task
            deliver(index, number, asker.answer(model, prompt, number))

        in_turns = filter(None, chain.from_iterable(zip_longest(*runs)))
        at_once = self.servers.settings.concurrency * len(askers)
        askers[0].protocol.client.each(ask, in_turns, lambda task: advance(), self.must_stop, at_once)

    def _context_for(self, requests: Sequence[Request]) -> int | None:
        """Return the most tokens in a sequence, and warn if vLLM's limit is what will cut an answer off."""
        limit = self.servers.max_length
        assert limit is not None
        longest = max((one.prompt for one in requests), key=lambda prompt: len(prompt.example.prompt))
        length, fix = len(longest.example.prompt), "Give it more memory, or raise --max-model-len in sample.vllm.args."
        if length >= limit:
            raise InputError(
                f"{longest.example.source}: the prompt has {length:,} tokens, and vLLM takes {limit:,}. {fix}"
            )
        if length + self.token_budget(longest) > limit:
            self.servers.own[0].protocol.client.warn_once(
                f"takes at most {limit:,} tokens in a prompt with its answer, so answers may be cut off there. {fix}"
            )
        return min(self.context or limit, limit)
