"""A check of given answers: how pairs and labels are ranked, or else the loss."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from preftune.core.types import Answer, Example
from preftune.data.tokenization.tokenizer import BatchTokenizer
from preftune.evaluation.checks import FixedCheck, Result, example, paired, worst
from preftune.evaluation.comparison import Comparison, Scored
from preftune.evaluation.statistics import wins
from preftune.evaluation.subject import Subject
from preftune.objectives.traits import Traits
from preftune.scoring.cache import content_key

_SHARE_TOLERANCE, _LOSS_TOLERANCE = 0.02, 0.05
_PIECE_TOKENS, _FEWEST_PIECES = 512, 8
_PROMPT_TOKENS = 48  # of its end, in an example


class ScoredCheck(FixedCheck):
    """A check that needs no sampling: it compares the two models' log-probabilities of given answers."""

    generates = False

    def __init__(self, examples: Sequence[Example], tokenizer: Any, tolerance: float | None, rewards: bool) -> None:
        """Keep the examples to score. `rewards` says that the model is a reward model."""
        self._examples, self._tokenizer, self._tolerance, self._rewards = examples, tokenizer, tolerance, rewards
        keys = b"".join(content_key(one.prompt, answer) for one in examples for answer in one.answers)
        self.identity = "scores", xxhash.xxh3_128_hexdigest(keys), [len(one.answers) for one in examples]

    def measure(self, model: Subject) -> Any:
        """Return a model's summed log-probability of each answer of each example."""
        return [[float(one.sum(dtype=np.float64)) for one in own] for own in model.logps(self._examples)]

    def compare(self, before: Any, after: Any) -> Result:
        """Compare how well the two models rank the answers or, where there is no ranking, their loss."""

        def spread(one: Example, sums: Sequence[float]) -> list[np.ndarray]:
            return [np.full(own.length, total / own.length) for own, total in zip(one.answers, sums, strict=True)]

        rows = zip(self._examples, before, after, strict=True)
        both = Comparison([Scored(one, spread(one, was), spread(one, now)) for one, was, now in rows], Traits())
        # Summed log-probabilities would rank by length.
        was, now = (side / (1 if self._rewards else both.lengths) for side in (both.before, both.after))
        return self._ranking(both, was, now) if len(both.chosen) else self._loss(both, -was, -now)

    def _ranking(self, both: Comparison, was: np.ndarray, now: np.ndarray) -> Result:
        first, second = wins(both.gap(was)), wins(both.gap(now))
        owners = {"prompts": both.prompts[both.chosen], "partners": both.prompts[both.rejected], "weights": both.shares}
        tolerance = _SHARE_TOLERANCE if self._tolerance is None else self._tolerance
        shown = []
        for pair in worst(second - first):
            (prompt, good), (_, bad) = self._texts(both, both.chosen[pair]), self._texts(both, both.rejected[pair])
            shown.append(example(prompt, f"(preferred) {good}", f"(preferred) {bad}"))
        result: Result = paired(first, second, tolerance, "share ranked right", **owners) | {"examples": shown}
        if max(result.get("before") or 0, result.get("after") or 0) <= tolerance and not result.get("failed"):
            result["note"] = "The start ranks almost none of them right, so this check cannot show a loss."
        return result

    def _loss(self, both: Comparison, was: np.ndarray, now: np.ndarray) -> Result:
        wanted = bool(both.as_chosen.any())  # else all are undesirable, and a high loss is good
        tolerance = _LOSS_TOLERANCE if self._tolerance is None else self._tolerance
        shown = [
            example(" ".join(self._texts(both, at)), f"loss {was[at]:.2f}", f"loss {now[at]:.2f}")
            for at in worst(was - now if wanted else now - was)
        ]
        result = paired(was, now, tolerance, "loss per token", not wanted, prompts=both.owners, weights=both.lengths)
        return result | {"examples": shown}

    def _texts(self, both: Comparison, index: int) -> tuple[str, str]:
        one = both.scored[both.owners[index]].example
        answer = one.answers[index - int(np.searchsorted(both.owners, both.owners[index]))]
        parts = one.prompt[one.prompt >= 0][-_PROMPT_TOKENS:], answer.tokens
        prompt, text = (self._tokenizer.decode(part.tolist(), skip_special_tokens=True).strip() for part in parts)
        return prompt, text


def text_examples(text: str, name: str, tokenizer: Any, context: int | None) -> list[Example]:
    """Cut a text into consecutive examples, so that every token but the first is scored once."""
    ids = np.array(tokenizer.encode(text, add_special_tokens=False, verbose=False), np.int32)
    lead = BatchTokenizer(tokenizer).start
    size = max(min(_PIECE_TOKENS, (context or 2**31) - 1 - max(len(lead), 1), len(ids) // _FEWEST_PIECES), 4)
    return [
        Example(np.array([*lead, ids[at - 1]], np.int32), (Answer(ids[at : at + size]),), source=f"{name}, token {at}")
        for at in range(1, len(ids), size)
    ]
