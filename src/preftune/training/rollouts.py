"""A step's judged answers: as rows of JSON values, which a log or a checkpoint can hold, and as examples."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from preftune.core.types import Answer, Example
from preftune.data.prompts import Prompts
from preftune.objectives import Objective
from preftune.sampling.judges.rewards import Group, Rewards
from preftune.sampling.sample import answer_of, written_answers

Row = dict[str, Any]
_NOT_LOGGED = "key", "old_logps", "server_logps"


def rows_of(groups: Sequence[Group], rewards: Rewards) -> list[Row]:
    rows = []
    for number, (prompt, samples) in enumerate(groups):
        ids, answers = written_answers(samples)
        for place, (sample, answer) in enumerate(zip(samples, answers, strict=True)):
            answer["reward"] = rewards.totals[number][place]
            answer["rewards"] = {name: own[number][place] for name, own in rewards.parts.items()}
            optional = {"server_logps": sample.logps, "extra": rewards.extras.get((number, place))}
            answer |= {key: value for key, value in optional.items() if value}
        ids = ids or prompt.example.prompt.tolist()
        rows.append({"key": prompt.key, "prompt": prompt.written, "prompt_ids": ids, "answers": answers})
    return rows


def without_old_logps(row: Row) -> Row:
    return row | {"answers": [{key: one[key] for key in one if key != "old_logps"} for one in row["answers"]]}


def logged(step: int, row: Row) -> Row:
    def shown(values: Row) -> Row:
        return {key: value for key, value in values.items() if key not in _NOT_LOGGED}

    return {"step": step} | shown(row) | {"answers": list(map(shown, row["answers"]))}


def examples_of(rows: Sequence[Row], prompts: Prompts, objective: Objective, max_tokens: int) -> list[Example]:
    examples: list[Example] = []
    for row in rows:
        prompt, answers = prompts.by_key(row["key"]).example, [_answer(one, max_tokens) for one in row["answers"]]
        if "episode" in row["answers"][0]:
            prompt = replace(prompt, prompt=np.array(row["prompt_ids"], np.int32))
        if objective.policy_gradient is None:
            examples += _ranked(prompt, answers, objective.splits_pairs)
        else:
            # Packs join them again where they fit. Apart, the prompt costs no more than the answers beside it.
            size = max(len(prompt.prompt) // max(len(answer.tokens) for answer in answers), 1)
            examples += [replace(prompt, answers=tuple(answers[at : at + size])) for at in range(0, len(answers), size)]
    return examples


def _answer(row: Row, max_tokens: int) -> Answer:
    logps: Row = {key: np.array(row[key], np.float32) for key in ("old_logps", "server_logps") if key in row}
    return answer_of(
        row,
        reward=row["reward"],
        advantage=row.get("advantage", 0.0),
        ended=row["ended"],
        max_tokens=max_tokens,
        **logps,
    )


def _ranked(prompt: Example, answers: Sequence[Answer], as_labels: bool) -> Iterator[Example]:
    """For an objective on preferences: the distinct answers that have a reward, unless they all tie."""
    distinct = {answer.tokens.tobytes(): answer for answer in answers if answer.reward is not None}.values()
    levels = sorted({answer.reward or 0.0 for answer in distinct}, reverse=True)
    ranked = [replace(answer, rank=levels.index(answer.reward or 0.0)) for answer in distinct]
    if len(levels) > 1 and as_labels:
        yield from (replace(prompt, answers=(replace(one, rank=None, label=not one.rank),)) for one in ranked)
    elif len(levels) > 1:
        yield replace(prompt, answers=tuple(ranked))
