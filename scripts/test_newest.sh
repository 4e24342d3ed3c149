#!/usr/bin/env bash
# Run the tests with the newest version of every dependency that pyproject.toml allows. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=.venv-newest
"${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/pip" install --quiet --no-compile --upgrade --upgrade-strategy eager --editable ".[dev]"
echo "Versions that differ from constraints.txt:" >&2
"$venv/bin/pip" freeze --exclude-editable | tr 'A-Z_' 'a-z-' | grep -vxFf <(sed 's/ ;.*//' constraints.txt) >&2 || true
unset PYTHONDONTWRITEBYTECODE
"$venv/bin/python" -m pytest --quiet --numprocesses 2 --dist loadfile --no-loadscope-reorder "$@"
