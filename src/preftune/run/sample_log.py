"""A run's sampled answers, for people: in samples.jsonl, the terminal and the trackers."""

from __future__ import annotations

import textwrap
from collections import Counter
from dataclasses import dataclass
from typing import Any

from preftune.core import world
from preftune.core.console import log
from preftune.core.run_folder import RunFolder, explained_write
from preftune.data.io.values import common_prefix_length
from preftune.evaluation.evidence import prompt_text
from preftune.sampling.judges.consistency import JUDGED, store_judged
from preftune.sampling.judges.metrics import is_tied
from preftune.sampling.rollout import Rollout, group_to_json
from preftune.sampling.rows import json_line
from preftune.training.trackers import Trackers

_SHOWN_CHARACTERS = 160
_LEAD_IN = 25  # the characters that are shown before two answers differ
_NOT_LOGGED = "key", "old_logps", "server_logps"


@dataclass
class SampleLog:
    """Writes the answers that a run samples to its folder and its trackers."""

    folder: RunFolder
    every: int
    trackers: Trackers | None
    _warned: bool = False

    def show(self, step: int, groups: list[list[Rollout]]) -> None:
        """Warn of tools that keep failing, and write the step's rollouts if that is due."""
        self._warn_of_failing_tools([rollout for group in groups for rollout in group])
        if self.every and step % self.every == 0:
            world.on_main(lambda: self._write(step, groups))

    def keep_scores(self, record: dict[str, Any]) -> None:
        """Store some judged answers, so that a resumed run can check that its judges score them alike."""

        def store() -> None:
            with explained_write(self.folder.path / JUDGED):
                store_judged(self.folder.path, record)

        world.on_main(store)

    def _warn_of_failing_tools(self, rollouts: list[Rollout]) -> None:
        calls, errors = (sum(one.episode[key] for one in rollouts if one.episode) for key in ("calls", "errors"))
        if 2 * errors > calls and not self._warned:
            self._warned = True
            results = (turn["content"] for one in rollouts for turn in one.messages or () if turn["role"] == "tool")
            said = Counter(text for text in results if text.startswith('{"error"')).most_common(1)
            log.warning(
                f"{errors} of {calls} tool calls failed. Most often: {_short(said[0][0]) if said else 'too long'}"
            )

    def _write(self, step: int, groups: list[list[Rollout]]) -> None:
        self.folder.add_samples(json_line(_logged(step, group)) for group in groups)
        group = min(groups, key=lambda group: is_tied([rollout.reward for rollout in group]))
        judged = sorted((one for one in group if one.reward is not None), key=lambda one: -(one.reward or 0))
        ends = judged[:1] + judged[1:][-1:]
        texts = _from_difference([one.transcript for one in ends])
        lines = [f"  {one.reward:7.3g}  {_short(text)}" for one, text in zip(ends, texts, strict=True)]
        title = (
            f"Step {step}, {'the best and worst' if len(judged) > 1 else 'an'} answer to: {_short(_asked(group[0]))}"
        )
        log.info("\n".join([title, *(lines or [f"  {_short(group[0].transcript)}"])]))
        if self.trackers is not None:
            table = [
                {"prompt": _asked(one), "text": one.transcript, "reward": one.reward, "ended": one.ended}
                for group in groups
                for one in group
            ]
            self.trackers.log_table(step, table)


def _from_difference(texts: list[str]) -> list[str]:
    """Cut a long common beginning from two different texts, so that a short excerpt shows where they differ."""
    shared = common_prefix_length(*texts) if len(set(texts)) == 2 else 0
    return [f"...{text[shared - _LEAD_IN :]}" for text in texts] if shared > 2 * _LEAD_IN else texts


def _logged(step: int, group: list[Rollout]) -> dict[str, Any]:
    def shown(values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if key not in _NOT_LOGGED}

    row = group_to_json(group)
    return {"step": step} | shown(row) | {"answers": list(map(shown, row["answers"]))}


def _asked(rollout: Rollout) -> str:
    return prompt_text(rollout.prompt.written)


def _short(text: str) -> str:
    return textwrap.shorten(text, _SHOWN_CHARACTERS, placeholder=" ...")
