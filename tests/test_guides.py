"""Every command and script of docs/guides runs as it is written, with a tiny model in the real one's place."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from preftune.config import load_config

SCRIPT = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "scripts" / "run_guides.py")))
GUIDES = [guide for guide in SCRIPT.GUIDES if guide.name != "README.md"]


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return SCRIPT.save_tiny_model(tmp_path_factory.mktemp("chat"))


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guide_runs_as_written(guide, chat_model, tmp_path):
    assert SCRIPT.run_guide(guide, tmp_path, chat_model) > 0
    run = [block for block in SCRIPT.blocks(guide) if block.is_run and block.language == "sh"]
    trainings = [words for block in run for words in SCRIPT.commands(block) if words[1] == "train"]
    for words in trainings:
        folder = tmp_path / words[words.index("--out") + 1]
        assert json.loads((folder / "run.json").read_text())["status"] == "finished"
        assert (folder / "report.html").exists()


def test_commands_that_are_not_run_still_have_valid_settings():
    left_out = [block for guide in GUIDES for block in SCRIPT.blocks(guide) if block.text.startswith(SCRIPT.NOT_RUN)]
    trainings = [words for block in left_out for words in SCRIPT.commands(block) if "train" in words]
    assert trainings
    for words in trainings:
        load_config(overrides=[word for word in words[words.index("train") :] if "=" in word])


@pytest.mark.parametrize(
    ("block", "message"),
    [("preftune check --data absent.jsonl", "exited with 2"), ("curl localhost", "Not run by the tests")],
)
def test_a_command_that_fails_or_cannot_run_fails_its_guide(block, message, chat_model, tmp_path):
    guide = tmp_path / "guide.md"
    guide.write_text(f"```sh\n{block}\n```\n")
    with pytest.raises(RuntimeError, match=message):
        SCRIPT.run_guide(guide, tmp_path / "work", chat_model)
