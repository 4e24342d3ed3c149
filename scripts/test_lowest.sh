#!/usr/bin/env bash
# Run the tests with every dependency at the lower bound of its range. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=.venv-lowest
"${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/python" - > "$venv/lowest.txt" <<'PYTHON'
import tomllib

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
    print(*(requirement.replace(">=", "==") for requirement in requirements if ">=" in requirement), sep="\n")
PYTHON
"$venv/bin/pip" install --quiet --no-compile --constraint "$venv/lowest.txt" --editable ".[dev]"
unset PYTHONDONTWRITEBYTECODE
"$venv/bin/python" -m pytest --quiet --numprocesses 2 --dist loadfile --no-loadscope-reorder "$@"
