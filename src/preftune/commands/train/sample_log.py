"""A run's judged answers, for people: in samples.jsonl, the terminal and the trackers."""

from __future__ import annotations

import textwrap
from collections import Counter
from dataclasses import dataclass
from typing import Any

from preftune.core import world
from preftune.core.console import log
from preftune.core.run_folder import RunFolder, explained_write
from preftune.evaluation.evidence import prompt_text
from preftune.sampling.judges.consistency import JUDGED, store_judged
from preftune.sampling.judges.metrics import is_tied
from preftune.sampling.rows import json_line
from preftune.sampling.sample import text_of
from preftune.training.rollouts import Row, logged
from preftune.training.trackers import Trackers

_SHOWN_CHARACTERS = 160


@dataclass
class SampleLog:
    folder: RunFolder
    every: int
    trackers: Trackers | None
    _warned: bool = False

    def show(self, step: int, rows: list[Row]) -> None:
        self._warn_of_failing_tools([answer for row in rows for answer in row["answers"] if "episode" in answer])
        if self.every and step % self.every == 0:
            world.on_main(lambda: self._write(step, rows))

    def keep_scores(self, record: dict[str, Any]) -> None:
        def store() -> None:
            with explained_write(self.folder.path / JUDGED):
                store_judged(self.folder.path, record)

        world.on_main(store)

    def _warn_of_failing_tools(self, answers: list[Row]) -> None:
        calls, errors = (sum(answer["episode"][key] for answer in answers) for key in ("calls", "errors"))
        if 2 * errors > calls and not self._warned:
            self._warned = True
            results = (turn["content"] for one in answers for turn in one["messages"] if turn["role"] == "tool")
            said = Counter(text for text in results if text.startswith('{"error"')).most_common(1)
            log.warning(
                f"{errors} of {calls} tool calls failed. Most often: {_short(said[0][0]) if said else 'too long'}"
            )

    def _write(self, step: int, rows: list[Row]) -> None:
        self.folder.add_samples(json_line(logged(step, row)) for row in rows)
        row = min(rows, key=lambda row: is_tied([answer["reward"] for answer in row["answers"]]))
        judged = sorted((one for one in row["answers"] if one["reward"] is not None), key=lambda one: -one["reward"])
        lines = [f"  {one['reward']:7.3g}  {_short(text_of(one))}" for one in judged[:1] + judged[1:][-1:]]
        log.info(
            "\n".join([f"Step {step}, the best and worst answer to: {_short(prompt_text(row['prompt']))}", *lines])
        )
        if self.trackers is not None:
            table = [
                {
                    "prompt": prompt_text(row["prompt"]),
                    "text": text_of(one),
                    "reward": one["reward"],
                    "ended": one["ended"],
                }
                for row in rows
                for one in row["answers"]
            ]
            self.trackers.log_table(step, table)


def _short(text: str) -> str:
    return textwrap.shorten(text, _SHOWN_CHARACTERS, placeholder=" ...")
