import json
import re
import subprocess
import sys

import pytest

from preftune.config import load_config
from preftune.objectives import build_objective

WITHOUT_TORCH = {
    "train --help": (0, "Examples:"),
    "check --data good.jsonl": (0, "4 kept"),
    "train --data good.jsonl --out a": (2, "--model"),
    "train --model m --out a": (2, "--data"),
    "train --model m --data good.jsonl": (2, "--out"),
    "train --model m --data good.jsonl --out a optim.learning_rate=1": (2, "optim.learning_rate: unknown key"),
    "train --model m --data good.jsonl --out a objective.bta=1": (2, "Did you mean beta?"),
    "train --model m --data good.jsonl --out a objective.name=dop": (2, "Did you mean dpop?"),
    "score --data good.jsonl --out s.jsonl": (2, "--model"),
    "eval --model m": (2, "--reference"),
    "eval --model m --reference m --data good.jsonl objective.bta=1": (2, "Did you mean beta?"),
    "export absent --out b": (2, "not a run folder"),
}


def test_help_and_wrong_arguments_do_not_wait_for_torch(here):
    script = """if True:
        import contextlib, io, json, sys
        from preftune.cli import main

        for line in sys.argv[1:]:
            sys.argv, said = ["preftune", *line.split()], io.StringIO()
            with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
                try:
                    main()
                except SystemExit as end:
                    status = end.code
            print(json.dumps([status, said.getvalue(), "torch" in sys.modules]))
    """
    done = subprocess.run([sys.executable, "-c", script, *WITHOUT_TORCH], capture_output=True, text=True, check=True)
    for (line, (status, words)), found in zip(WITHOUT_TORCH.items(), done.stdout.splitlines(), strict=True):
        found_status, said, imported_torch = json.loads(found)
        assert (found_status, words in said, imported_torch) == (status, True, False), (line, said)


def test_the_help_shows_ten_settings_that_work_together(command):
    _, manual, _ = command("train", "--help")
    settings = re.findall(r"(?m)^ +(\w+\.\w+=\S+)  ", manual)
    assert len(settings) == 10
    build_objective(load_config(overrides=settings).objective)


@pytest.mark.parametrize("name", ["train", "check", "score", "eval", "report", "export"])
def test_the_help_shows_no_python_type(command, name):
    status, manual, _ = command(name, "--help")
    assert (status, "Usage:" in manual, re.findall(r"<\w.*>", manual)) == (0, True, [])


@pytest.mark.parametrize("flag", ["--model", "--reference", "--data", "--judge"])
def test_eval_refuses_an_empty_flag(command, flag):
    status, _, error = command("eval", f"{flag}=")
    assert (status, error) == (2, f"error: {flag} is empty. Give it a value, or leave it out.\n")
