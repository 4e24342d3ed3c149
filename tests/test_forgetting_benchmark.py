"""The questions of benchmarks/forgetting.py are independent of all that a model is trained on or checked with."""

import json
import re
import runpy
from pathlib import Path

import pytest
from python_calamine import CalamineWorkbook

from preftune.evaluation.checks.tasks import SKILLS, items, level_count

ROOT = Path(__file__).parents[1]
SCRIPT = runpy.run_path(str(ROOT / "benchmarks" / "forgetting.py"))
SETS = SCRIPT["SETS"]
PROMPTS = [question.messages for columns in SETS.values() for column in columns.values() for question in column]


def runs_of_four(prompts) -> set[tuple[str, ...]]:
    texts = (one if isinstance(one, str) else " ".join(message["content"] for message in one) for one in prompts)
    words = [re.findall(r"\w+", text.lower()) for text in texts]
    return {tuple(one[start : start + 4]) for one in words for start in range(len(one) - 3)}


def test_the_sets_are_whole_and_disjoint():
    assert [len(column) for column in SETS["report"].values()] == [24] * 7 + [20]
    assert [len(column) for column in SETS["tune"].values()] == [16] * 7 + [20]
    assert len(set(map(json.dumps, PROMPTS))) == len(PROMPTS)


def test_no_run_of_four_words_is_shared_with_the_check_or_the_rehearsal():
    lines = (ROOT / "src/preftune/training/rehearsal_prompts.jsonl").read_text(encoding="utf-8").splitlines()
    checked = [item.row for skill in SKILLS for level in range(level_count(skill)) for item in items(skill, level)]
    others = [row["prompt"] for row in [*checked, *map(json.loads, lines)]]
    assert runs_of_four(PROMPTS) & runs_of_four(others) == set()


def test_no_question_is_in_the_example_data():
    known = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "examples/data").iterdir())
    known += str(CalamineWorkbook.from_path(ROOT / "examples/feedback.xlsx").get_sheet_by_index(0).to_python())
    assert [messages for messages in PROMPTS if messages[-1]["content"] in known] == []


@pytest.mark.parametrize(
    ("column", "answer", "is_right"),
    [
        ("facts", "Arr, matey, it be Paris!", True),
        ("facts", "Arr, matey, it be a city!", False),
        ("small sums", "Arr, that be seven!", True),
        ("small sums", "3 plus 4 makes 17.", False),
        ("code", "Arr! def plus(a, b):\n    return a + b", True),
        ("code", "Arr, matey, a + b!", False),
        ("voice", "Arr, it be an owlet, matey!", True),
        ("voice", "Yes, a young owl is an owlet.", False),
    ],
)
def test_a_mark_ignores_the_style(column, answer, is_right):
    assert SETS["report"][column][0].is_right(answer) == is_right
