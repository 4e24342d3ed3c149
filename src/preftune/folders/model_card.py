"""A model's README.md. It is made to be published, so it quotes no data and no local path."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from preftune.core.paths import write_atomically
from preftune.core.run_folder import RunFolder
from preftune.core.yaml_text import dump_yaml, read_yaml
from preftune.evaluation.gain import gain_line
from preftune.evaluation.harm import check_rows
from preftune.evaluation.statistics import shown
from preftune.evaluation.verdict import Verdict, gain_name

_COLUMNS = "name", "measure", "before", "after", "change", "remark"


def write_card(folder: RunFolder, out: Path, step: int, verdicts: Sequence[Verdict] = ()) -> None:
    """Write the card for the weights of that step, which are in `out`, with every verdict on them."""
    record, settings = folder.record(), read_yaml(folder.config_file)
    adapter, is_gguf = (out / "adapter_config.json").exists(), any(out.glob("*.gguf"))
    header = {"library_name": "gguf" if is_gguf else "peft" if adapter else "transformers", "tags": ["preftune"]}
    header["pipeline_tag"] = "text-classification" if record.get("reward_model") else "text-generation"
    if record["base_model"]:
        header["base_model"] = record["base_model"]
    facts = {
        "base model": record["base_model"] or Path(settings["model"]["path"] or "passed from Python").name,
        "steps": step,
        "training examples": record["counts"]["train"]["examples"],
        **{key: value for key, value in record["settings"].items() if key != "reference"},
    }
    facts["optim"] = facts["optim"] | {key: settings["optim"].get(key) for key in ("lr", "schedule")}
    validation = [line for line in folder.metrics() if line["split"] == "val" and line["step"] == step]
    if validation:
        facts["validation"] = {key: value for key, value in validation[0].items() if "time" not in key}
    kind = ("reward " if record.get("reward_model") else "") + ("adapter" if adapter else "model")
    verdict = "\n".join(map(_verdict, verdicts)) or "These weights have not been judged.\n"
    verdict += _as_exported(out / "rescoring.json")
    write_atomically(
        out / "README.md",
        f"---\n{dump_yaml(header)}---\n\n# A preference-tuned {kind}\n\n"
        f"Trained with preftune {record['versions']['preftune']}. The starting model's licence applies.\n\n"
        f"## Verdict\n\n{verdict}\n## Training\n\n{_block(facts)}",
    )


def write_trainer_card(out: Path, base_model: str | None, facts: dict[str, Any]) -> None:
    """Write the card for weights that a user's own loop has trained. `base_model` is a hub name, if there is one."""
    adapter = (out / "adapter_config.json").exists()
    header: dict[str, Any] = {"library_name": "peft" if adapter else "transformers", "tags": ["preftune"]}
    header |= {"pipeline_tag": "text-generation"} | ({"base_model": base_model} if base_model else {})
    write_atomically(
        out / "README.md",
        f"---\n{dump_yaml(header)}---\n\n# A tuned {'adapter' if adapter else 'model'}\n\n"
        f"Trained in a loop over the Trainer of preftune {version('preftune')}. "
        "The starting model's licence applies.\n\n"
        f"## Verdict\n\nThese weights have not been judged.\n\n## Training\n\n{_block(facts)}",
    )


def _block(facts: dict[str, Any]) -> str:
    """Return the facts as an indented block, which nothing in a user's names can end."""
    return "".join(f"    {line}\n" for line in dump_yaml(json.loads(json.dumps(facts))).splitlines())


def _verdict(verdict: Verdict) -> str:
    text, result = f"**{_plain(verdict.outcome)}**, against the starting model.", verdict.figures
    if name := gain_name(result):
        text += f" On {result['prompts']:,} prompts, `{name}` is {shown(result, name, '.3f')}."
    if among := result.get("chosen_among"):
        text += f" That interval allows for its being chosen among {int(among)}."
    if all(check["change"] is None for check in verdict.checks.values()):
        text += " Nothing else was checked."
    return text + _table(verdict.checks) + "\n"


def _as_exported(file: Path) -> str:
    if not file.exists():
        return ""
    rescored = json.loads(file.read_bytes())
    return f"\n## As exported\n\n{_plain(gain_line(rescored))}{_table(rescored.get('checks', {}))}\n"


def _table(checks: Mapping[str, Any]) -> str:
    """Return the checks as a Markdown table. Their notes are left out, since those may name the user's files."""
    table = [["Check", "Measure", "Before", "After", "Change (95% interval)", "Finding"], ["---"] * len(_COLUMNS)]
    for row in check_rows(checks):
        if not row["change"]:
            row["remark"] = "failed" if checks[row["name"]].get("failed") else "does not apply"
        table.append([_plain(row[column]) for column in _COLUMNS])
    return "\n\n" + "\n".join(f"| {' | '.join(cells)} |" for cells in table) if checks else ""


def _plain(text: str) -> str:
    """Escape text with HTML entities, so that no name is read as Markdown or HTML."""
    return re.sub(r"[^A-Za-z0-9 .,:()+%-]", lambda found: f"&#{ord(found[0])};", str(text))
