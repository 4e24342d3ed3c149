"""A teacher on a vLLM server, which gives its likeliest tokens at each position of a sequence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from preftune.core import world
from preftune.core.errors import InputError, did_you_mean
from preftune.core.types import Answer, Example, TeacherOutput
from preftune.sampling.client import Client, ServerError
from preftune.scoring.teacher import Teacher, TeacherPrompts

_PROBE = "A tokenizer's test: 12345 + x_y = naïve, 你好\n\tdef f(): return None"
_PROBED_IDS = 256


class ServedTeacher(Teacher):
    """A teacher on a vLLM server, which gives the log-probabilities of its likeliest tokens."""

    def __init__(self, client: Client, model: str, top_k: int, prompts: TeacherPrompts) -> None:
        super().__init__(prompts)
        self._client, self._model, self._top_k = client, model, top_k

    def outputs(self, batch: Sequence[Example]) -> list[TeacherOutput]:
        """Ask the server for its top tokens at each token of each answer."""
        answers = [(example, answer) for example in batch for answer in example.answers]

        def ask_share(share: slice) -> dict[int, TeacherOutput]:
            found: dict[int, TeacherOutput] = {}

            def ask(index: int) -> None:
                found[index] = self._output(*answers[index])

            self._client.each(ask, range(len(answers))[share])
            return found

        outputs = {index: output for found in world.on_each(ask_share) for index, output in found.items()}
        return [outputs[index] for index in range(len(answers))]

    def _output(self, example: Example, answer: Answer) -> TeacherOutput:
        scored, rows = np.ones(len(answer.tokens), bool) if answer.scored is None else answer.scored, []
        for sequence, part in answer.sequences(example.prompt):
            if len(indices := len(sequence) - len(scored[part]) + np.flatnonzero(scored[part])):
                rows += top_tokens(self._client, self._model, sequence.tolist(), indices.tolist(), self._top_k)
        logps, token_ids = ([[pair[column] for pair in row] for row in rows] for column in (0, 1))
        return TeacherOutput(torch.tensor(logps), token_ids=torch.tensor(token_ids))


def top_tokens(client: Client, model: str, ids: list[int], indices: list[int], count: int) -> list[list[Any]]:
    """Return the `count` likeliest tokens at these indices of a sequence, each as (log-probability, id)."""
    body = {"model": model, "prompt": ids, "max_tokens": 1, "prompt_logprobs": count}
    reply = client.post(f"{client.root}/v1/completions", body)
    try:
        known = reply["choices"][0]["prompt_logprobs"]
        # The sequence's own token comes too, wherever it ranks.
        rows = [sorted(((float(one["logprob"]), int(id)) for id, one in known[at].items()))[-count:] for at in indices]
        if len(known) != len(ids) or any(len(row) != count for row in rows):
            raise ValueError("too few tokens")
    except (LookupError, TypeError, ValueError, AttributeError):
        raise ServerError(
            f"{client.name} returned no usable top tokens: {client.quoted(reply)}. Check its log."
        ) from None
    return rows


def served_context(client: Client, model: str) -> int | None:
    """Return the most tokens that the server scores in a sequence, or None if it does not say."""
    for listed in client.optional("/models").get("data") or []:
        if isinstance(listed, dict) and listed.get("id") == model and isinstance(listed.get("max_model_len"), int):
            return int(listed["max_model_len"]) - 1  # each request also generates one token
    return None


def served_model(client: Client, asked: str | None, top_k: int, tokenizer: Any) -> str:
    """Return the teacher's name on the server, once that has shown the student's tokenizer and given top tokens."""
    if client.kind != "vllm":
        raise InputError(f"{client.name} is not vLLM, and only vLLM gives top tokens. Use it, or set teacher.path.")
    names = list(client.models())
    if asked is None and len(names) != 1:
        raise InputError(f"{client.name} serves {', '.join(names)}. Name one in teacher.server_model.")
    if (model := asked or names[0]) not in names:
        raise InputError(f"teacher.server_model: {client.name} has no {model!r}. {did_you_mean(model, names)}")

    # Ids from all over the vocabulary, and the added ones at its end, which related tokenizers differ in.
    spread = np.unique(np.linspace(0, len(tokenizer) - 1, _PROBED_IDS).astype(int)).tolist()
    text = _PROBE + tokenizer.decode(spread) + "".join(list(tokenizer.get_added_vocab())[:_PROBED_IDS])
    own = tokenizer.encode(text, add_special_tokens=False)
    reply = client.post(f"{client.root}/tokenize", {"model": model, "prompt": text, "add_special_tokens": False})
    if not isinstance(reply, dict) or reply.get("tokens") != own:
        raise InputError(
            f"{client.name} has another tokenizer than the model, so their tokens cannot be compared. "
            "Serve a teacher with the same vocabulary."
        )
    try:
        top_tokens(client, model, own[:2], [1], top_k)
    except InputError as error:
        raise InputError(
            f"{error} If it is the count, lower teacher.top_k, or start vLLM with --max-logprobs."
        ) from None
    return model
