"""Judges that need an episode's own environment. They score it as it ends, and the score stays with the episode."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from preftune.core.user_code import started
from preftune.data.prompts import Prompt
from preftune.sampling.episodes.environment import Environment
from preftune.sampling.judges import Case, Judge, Score, ScoreSink
from preftune.sampling.judges.function import FunctionJudge
from preftune.sampling.sample import Sample


class _Kept:
    """Receives the score of one episode."""

    def __init__(self, step: tuple[int, int] | None, logged: dict[str, float]) -> None:
        self.step, self._logged = step, logged
        self.score: Score = None

    def keep(self, index: int, verdict: Score) -> None:
        self.score = verdict

    def advance(self, count: int) -> None: ...

    def log_metric(self, name: str, value: float) -> None:
        self._logged[str(name)] = float(value)

    def log_extra(self, index: int, column: str, value: Any) -> None: ...


class EnvironmentJudge(Judge):
    """A judge that needs the environment's instance, and so scores each episode as it ends."""

    sees_repeats = True

    def __init__(self, environment: Environment, judge: FunctionJudge) -> None:
        self._environment, self._judge, self._index = environment, judge, len(environment.scorers)
        self.name, self.label, self.if_unreadable = judge.name, judge.label, judge.if_unreadable
        self.identity = judge.identity
        environment.scorers.append(self._score)

    def _score(self, prompt: Prompt, sample: Sample, instance: Any, logged: dict[str, float]) -> Score:
        kept = _Kept(self._environment.step, logged)
        self._judge.decide([Case(prompt, (sample,), instance)], kept)
        return kept.score

    def try_out(self, prompts: Sequence[Prompt]) -> None:
        """Check the function's parameters against the data's columns. It cannot run without an episode."""
        self._judge.bind(prompts)

    def decide(self, cases: Sequence[Case], verdicts: ScoreSink) -> None:
        """Pass on the scores that were stored with each episode."""
        for index, case in enumerate(cases):
            episode = case.answers[0].episode
            assert episode is not None
            verdicts.keep(index, episode["scores"][self._index])
            for name, value in episode["logged"].items():
                verdicts.log_metric(name, value)
        verdicts.advance(len(cases))


def own_reward(environment: Environment) -> EnvironmentJudge | None:
    """Return a judge that calls the environment's `get_reward`, or None if no class has that method."""

    def get_reward(environments: list[Any]) -> list[Any]:
        return [started(one.get_reward).result() if hasattr(one, "get_reward") else None for one in environments]

    if not any(hasattr(kind.type, "get_reward") for kind in environment.kinds.values()):
        return None
    judge = FunctionJudge(get_reward, "The environment's get_reward", None, 1)
    judge.wanted = "Mend it: it is called with no arguments, and must return a number."
    return EnvironmentJudge(environment, judge)
