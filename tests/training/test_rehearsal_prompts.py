"""The rehearsal prompts are usable, and do not teach to the check of skills."""

import json
import re
from importlib.resources import files

from preftune.data.config import DataConfig
from preftune.data.prompts import read_prompts
from preftune.evaluation.checks.tasks import SKILLS, items, level_count

PATH = files("preftune.training") / "rehearsal_prompts.jsonl"
PROMPTS = [json.loads(line)["prompt"] for line in PATH.read_text(encoding="utf-8").splitlines()]


def words(prompt: str | list[dict[str, str]]) -> tuple[str, ...]:
    text = prompt if isinstance(prompt, str) else " ".join(message["content"] for message in prompt)
    return tuple(re.findall(r"\w+", text.lower()))


def runs_of_four(prompt: str | list[dict[str, str]]) -> set[tuple[str, ...]]:
    found = words(prompt)
    return {found[start : start + 4] for start in range(max(len(found) - 3, 1))}


def test_no_run_of_four_words_is_shared_with_the_check_of_skills():
    asked = [item for skill in SKILLS for level in range(level_count(skill)) for item in items(skill, level)]
    assert len(asked) > 5000
    checked = set().union(*(runs_of_four(item.row["prompt"]) for item in asked))
    assert {run for prompt in PROMPTS for run in runs_of_four(prompt)} & checked == set()


def test_the_prompts_are_distinct():
    assert len({words(prompt) for prompt in PROMPTS}) == len(PROMPTS) >= 300


def test_every_prompt_is_read_and_ends_with_a_user_turn():
    read = read_prompts(DataConfig(path=str(PATH)), None, context=None)
    expected = [[{"role": "user", "content": one}] if isinstance(one, str) else one for one in PROMPTS]
    assert [prompt.messages for prompt in read] == expected
    assert {prompt.messages[-1]["role"] for prompt in read} == {"user"}


def test_every_sixteen_lines_hold_a_plain_prompt_a_dialogue_and_a_system_prompt():
    kinds = ["plain" if isinstance(prompt, str) else prompt[0]["role"] for prompt in PROMPTS]
    for start in range(len(kinds) - 15):
        assert set(kinds[start : start + 16]) == {"plain", "user", "system"}
