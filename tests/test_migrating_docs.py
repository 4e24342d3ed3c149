"""docs/migrating.md names only settings that exist, on our side and on TRL's."""

import dataclasses
import inspect
import re
from pathlib import Path

import trl
from trl.experimental.cpo import CPOConfig
from trl.experimental.gkd import GKDConfig
from trl.experimental.orpo import ORPOConfig
from trl.experimental.server_distillation import ServerDistillationConfig

from preftune.config import Config, load_config
from preftune.core.section import sections_in
from preftune.objectives import build_objective
from preftune.objectives.term import BUILTINS

PAGE = (Path(__file__).parents[1] / "docs" / "migrating.md").read_text(encoding="utf-8")
PAGE = re.sub(r"(?s)```.*?```", "", PAGE)
# A row's mark, and the groups of classes that must each have its settings.
TRL_CLASSES = {
    "": [[trl.DPOConfig], [trl.KTOConfig]],
    "Script": [[trl.ModelConfig, trl.ScriptArguments]],
    "DPO": [[trl.DPOConfig]],
    "KTO": [[trl.KTOConfig]],
    "GRPO": [[trl.GRPOConfig]],
    "CPO": [[CPOConfig]],
    "ORPO": [[ORPOConfig]],
    "Distillation": [[trl.DistillationConfig]],
    "Server distillation": [[ServerDistillationConfig]],
    "GKD": [[GKDConfig]],
}


def spans(text):
    return re.findall(r"`([^`]+)`", text)


def rows(text):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if re.match(r"\| .*`", line)]


def assert_accepted(settings):
    """Those with a value are given together, as on a command line. The others must be keys."""
    config = load_config(overrides=[setting for setting in settings if "=" in setting])
    build_objective(config.objective)
    for key in (setting for setting in settings if "=" not in setting):
        section = Config
        for part in key.split("."):
            if part == "objective":
                parameters = BUILTINS[config.objective.get("name", "dpo")].model_fields
                assert key.removeprefix("objective.") in {"name", *parameters}, key
                break
            assert part in section.model_fields, key
            section = next(sections_in(section.model_fields[part].annotation), None)


def test_every_preftune_setting_in_a_table_is_accepted():
    cells = [ours for _, ours, _ in rows(PAGE) if ours != "None"]
    assert len(cells) > 50
    for cell in cells:
        assert spans(cell), cell
        assert_accepted([span for span in spans(cell) if not span.startswith(("--", "preftune "))])


def test_every_preftune_setting_in_the_prose_and_notes_is_accepted():
    text = re.sub(r"(?m)^\|[^|]*\|[^|]*\|", "", PAGE)
    settings = [span for span in spans(text) if re.match(r"\w+\.\w+", span) and not span.endswith((".py", ".yaml"))]
    assert settings
    for setting in settings:
        assert_accepted([setting])


def test_every_flag_exists(command):
    with_flags = {span for span in spans(PAGE) if "--" in span}
    assert with_flags
    for span in with_flags:
        status, manual, _ = command(span.split()[1] if span.startswith("preftune ") else "train", "--help")
        assert status == 0
        assert set(re.findall(r"--[\w-]+", span)) <= set(re.findall(r"--[\w-]+", manual))


def test_every_trl_setting_exists_in_the_release_named():
    section = PAGE.partition("## TRL\n")[2].partition("\n## ")[0]
    assert f"Checked against TRL {trl.__version__}." in section
    assert rows(section)
    for theirs, _, _ in rows(section):
        for classes in TRL_CLASSES[theirs.rpartition(": ")[0]]:
            fields = {field.name: field for config in classes for field in dataclasses.fields(config)}
            for name, _, value in (span.partition("=") for span in spans(theirs)):
                assert name in fields, f"{classes[0].__name__} has no {name}"
                described = fields[name].metadata
                assert not value or value in described.get("choices", []) or f"'{value}'" in described["help"], value


def test_every_loss_type_of_trls_dpo_carries_over():
    names = set(re.findall(r'loss_type == "(\w+)"', inspect.getsource(inspect.getmodule(trl.DPOTrainer))))
    assert "sigmoid" in names
    assert names <= BUILTINS.keys()
