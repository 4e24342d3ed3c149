#!/usr/bin/env bash
# Install preftune into .venv, with the extras named in the argument, such as "[dev]".
set -euo pipefail
cd "$(dirname "$0")/.."
python="${PYTHON:-python3}"
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11) and "preftune needs Python 3.11 or newer: set PYTHON to one.")'
[ -x .venv/bin/pip ] || "$python" -m venv .venv
echo "Installing preftune into .venv" >&2
# Unlike --constraint, these also reach the environment in which pip builds a package. pip 25.3 added the second.
export PIP_CONSTRAINT="constraints.txt ${PIP_CONSTRAINT:-}" PIP_BUILD_CONSTRAINT=constraints.txt
# Compiling every module ahead takes longer than the install, and most are never imported.
.venv/bin/pip install --quiet --no-compile --editable ".${1:-}"
