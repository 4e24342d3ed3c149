"""Tokenized examples, read from the cache one at a time."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, overload

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from preftune.core.images import as_text
from preftune.core.types import Answer, DataProfile, Example, PromptImage, Trait
from preftune.data.audit.findings import Audit
from preftune.data.tokenization.store import TokenStore


class Corpus(Sequence[Example]):
    """Examples over a memory-mapped cache. Views share the tokens, `audit` and `counts` of the whole."""

    def __init__(self, store: TokenStore, audit: Audit, max_tokens: int | None) -> None:
        self._store = store
        self.audit = audit
        self.max_tokens = max_tokens
        self.trained_prompts = 0  # the number of prompts that `unseen` has left out

    def __len__(self) -> int:
        return len(self._store.examples)

    @overload
    def __getitem__(self, index: int) -> Example: ...

    @overload
    def __getitem__(self, index: slice) -> Corpus: ...

    def __getitem__(self, index: int | slice) -> Example | Corpus:
        if isinstance(index, slice):
            return self.select(np.arange(len(self))[index])
        store = self._store
        fields = store.examples[index].item()
        start, length, _, first, count, weight, final_token, source, row, *_, margin, first_image, shown, _ = fields
        answers = tuple(map(self._answer, store.answers[first : first + count].tolist()))
        prompt, where = store.tokens[start : start + length], self.audit.where(source, row)
        images = store.images[first_image : first_image + shown].tolist() if shown else ()
        return Example(
            prompt, answers, weight, final_token, where, margin, tuple(self._image(p, where) for p in images)
        )

    def _image(self, fields: tuple[Any, ...], where: str) -> PromptImage:
        key, start, length, is_path, slots, token = fields
        content = self._store.files[start : start + length]
        if is_path:
            return PromptImage(key, path := os.fsdecode(content.tobytes()), path, slots, token)
        return PromptImage(key, f"An image of {where}", content, slots, token)

    def is_templated(self, index: int) -> bool:
        """Return whether the prompts of this example's file had already been through a chat template."""
        return self.audit.sources[self._store.examples[index]["source"]].templated

    @property
    def has_images(self) -> bool:
        """Return whether any example has an image."""
        return bool(self._store.examples["images"].any())

    @property
    def margins_fingerprint(self) -> str:
        """Return a hash of the margins. It is separate from `fingerprint`, since only a reward model reads them."""
        return xxhash.xxh3_128_hexdigest(self._store.examples["margin"].tobytes())

    def _answer(self, fields: tuple[Any, ...]) -> Answer:
        start, length, _, mask_start, _, rank, label, reward, ref_logp, _, first_branch, branches, _ = fields
        return Answer(
            tokens=self._store.tokens[start : start + length],
            rank=None if rank < 0 else rank,
            label=None if label < 0 else bool(label),
            reward=None if math.isnan(reward) else reward,
            ref_logp=None if math.isnan(ref_logp) else ref_logp,
            scored=None if mask_start < 0 else self._store.masks[mask_start : mask_start + length],
            branches=tuple(self._store.branches[first_branch : first_branch + branches].tolist()) if branches else (),
        )

    @property
    def counts(self) -> dict[str, int]:
        """Return the numbers of rows that were read, kept, dropped (also by reason) and truncated."""
        return self.audit.counts

    @property
    def prompt_keys(self) -> NDArray[np.uint64]:
        """Return a hash of each example's prompt tokens."""
        return np.ascontiguousarray(self._store.examples["key"], dtype=np.uint64)

    @property
    def task_keys(self) -> NDArray[np.uint64]:
        """Return `prompt_keys`, except that all the prompts of one task get the smallest of their keys."""
        keys, tasks = self.prompt_keys, self._store.examples["task"]
        if not tasks.any():
            return keys
        groups = [np.unique(names, return_inverse=True)[1] for names in (tasks, keys)]
        while True:  # two tasks with a prompt in common are one
            before = keys
            for group in groups:
                least = np.full(len(keys), np.iinfo(np.uint64).max, np.uint64)
                np.minimum.at(least, group, keys)
                keys = least[group]
            if np.array_equal(before, keys):
                return keys

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        """Return each example's number of tokens: the prompt plus all its answers."""
        return self._store.examples["length"] + self._sum_over_answers(self._store.answers["length"])

    @cached_property
    def fingerprint(self) -> str:
        """Return a hash of the tokens, ranks, labels, rewards, weights and order.

        Run folders store it: keep it stable.
        """
        examples, answers = self._store.examples, self._store.answers
        digest = xxhash.xxh3_128()
        for name in ("key", "answers", "weight", "final_token"):
            digest.update(examples[name].tobytes())
        owned = self._answer_indices()
        for name in ("key", "rank", "label", "reward"):
            digest.update(answers[name][owned].tobytes())
        return digest.hexdigest()

    @cached_property
    def profile(self) -> DataProfile:
        """Return how many examples have each trait, and the source of the first that does."""
        examples, answers = self._store.examples, self._store.answers
        count, final = examples["answers"], examples["final_token"]
        label = answers["label"][examples["first_answer"]]
        traits: dict[Trait, NDArray[np.bool_]] = {
            "pair": (count == 2) & ~final,
            "ranked": (count > 2) & ~final,
            "labelled": label >= 0,
            "single": (count == 1) & (label < 0),
            "final_token": final,
            "desirable": label == 1,
            "undesirable": label == 0,
            "weighted": examples["weight"] != 1,
            "margin": (examples["margin"] != 0) & ~np.isnan(examples["margin"]),
            "bad_margin": np.isnan(examples["margin"]),
            "no_reward": self._sum_over_answers(np.isnan(answers["reward"])) > 0,
            "no_ref_logp": self._sum_over_answers(np.isnan(answers["ref_logp"])) > 0,
            "several_chosen": (count > 2) & final,
        }
        present = {trait: has for trait, has in traits.items() if has.any()}
        return DataProfile(
            size=len(self),
            counts={trait: int(has.sum()) for trait, has in present.items()},
            first={trait: self[int(has.argmax())].source for trait, has in present.items()},
        )

    def select(self, indices: ArrayLike) -> Corpus:
        """Return a view of the examples at `indices`, in that order. A boolean mask works too."""
        chosen = np.asarray(indices)
        return self._view(examples=self._store.examples[chosen if chosen.size else chosen.astype(np.int64)])

    @property
    def tasks(self) -> NDArray[np.uint64]:
        """Return a hash of each example's task, or 0 for an example without one."""
        return np.ascontiguousarray(self._store.examples["task"], dtype=np.uint64)

    def with_keys(self, keys: Sequence[int], by_prompt: bool) -> Corpus:
        """Return a view whose `prompt_keys` are `keys`, for rows that differ in more than their prompts.

        With `by_prompt`, rows that have the same prompt stay on the same side of the holdout split.
        """
        examples = np.array(self._store.examples)
        examples["task"] = examples["key"] if by_prompt else 0
        examples["key"] = np.array(keys, np.uint64)
        return self._view(examples=examples)

    def unseen(self, trained: NDArray[np.uint64]) -> Corpus:
        """Return a view without the examples whose prompt keys are in `trained`, or all of them if none would be
        left.
        """
        seen = np.isin(self.prompt_keys, trained)
        if seen.all():
            return self
        view = self.select(~seen)
        view.trained_prompts = len(np.unique(self.prompt_keys[seen]))
        return view

    def unpaired(self) -> Corpus:
        """Return a view in which each pair is two labelled examples, the chosen one first.

        Other examples are unchanged.
        """
        examples, answers = self._store.examples, np.array(self._store.answers)
        is_pair = (examples["answers"] == 2) & ~examples["final_token"]
        first = examples["first_answer"][is_pair]
        chosen = first + (answers["rank"][first] > 0)
        both = np.stack([chosen, 2 * first + 1 - chosen], axis=1)
        answers["label"][both] = [1, 0]
        answers["rank"][both] = -1
        examples = np.repeat(examples, 1 + is_pair)
        from_pair = np.repeat(is_pair, 1 + is_pair)
        examples["first_answer"][from_pair] = both.ravel()
        examples["answers"][from_pair] = 1
        return self._view(examples=examples, answers=answers)

    def canonical(self, index: int) -> dict[str, Any]:
        """Return an example as a canonical row, which reads back as the same example.

        A truncated answer keeps its whole text beside its ids.
        """
        stored, example = self._store.examples[index], self[index]
        start, first = int(stored["text_start"]), int(stored["first_answer"])
        record = json.loads(self._store.texts[start : start + int(stored["text_length"])].tobytes())
        has_ids = (self.audit.unit == "tokens" or "prompt_ids" in record) and not example.images
        if example.images:
            record["images"] = list(map(as_text, example.images))
        slots = self._store.answers["slot"][first : first + len(example.answers)]
        record["answers"] = [record["answers"][slot] for slot in slots]
        for form, answer in zip(record["answers"], example.answers, strict=True):
            current: dict[str, Any] = {"rank": answer.rank, "label": answer.label, "ref_logp": answer.ref_logp}
            if has_ids:
                current["token_ids"] = answer.tokens.tolist()
                current["scored"] = None if answer.scored is None else answer.scored.tolist()
                current["branches"] = list(map(list, answer.branches)) or None
            for key, value in current.items():
                if value is None:
                    form.pop(key, None)
                else:
                    form[key] = value
        if has_ids:
            record["prompt_ids"] = example.prompt.tolist()
        return record

    def _view(self, **tables: NDArray[Any]) -> Corpus:
        view = Corpus(replace(self._store, **tables), self.audit, self.max_tokens)
        view.trained_prompts = self.trained_prompts
        return view

    def _sum_over_answers(self, values: NDArray[Any]) -> NDArray[np.int64]:
        running = np.concatenate([[0], np.cumsum(values, dtype=np.int64)])
        first = self._store.examples["first_answer"]
        return running[first + self._store.examples["answers"]] - running[first]

    def _answer_indices(self) -> NDArray[np.int64]:
        count = self._store.examples["answers"]
        offsets = self._store.examples["first_answer"] - (np.cumsum(count, dtype=np.int64) - count)
        return np.repeat(offsets, count) + np.arange(count.sum())


def shared_prompts(one: Corpus, other: Corpus) -> int:
    """Return the number of distinct prompts that occur in both corpora."""
    return len(np.intersect1d(one.prompt_keys, other.prompt_keys))
