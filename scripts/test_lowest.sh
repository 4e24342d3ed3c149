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
lowest = {}
for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
    lowest |= dict(requirement.split(">=") for requirement in requirements if ">=" in requirement)
print(*(f"{name}=={version}" for name, version in lowest.items()), sep="\n")
PYTHON
"$venv/bin/pip" install --quiet --no-compile --constraint "$venv/lowest.txt" --editable ".[dev]"
unset PYTHONDONTWRITEBYTECODE
"$venv/bin/python" -m pytest --quiet --numprocesses 2 --dist loadfile --no-loadscope-reorder "$@"
