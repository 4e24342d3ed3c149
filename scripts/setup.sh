#!/usr/bin/env bash
# Install preftune into .venv, with the extras named in the argument, such as "[dev]".
set -euo pipefail
cd "$(dirname "$0")/.."
python="${PYTHON:-python3}"
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11) and "preftune needs Python 3.11 or newer: set PYTHON to one.")'
[ -x .venv/bin/pip ] || "$python" -m venv .venv
echo "Installing preftune into .venv" >&2
# Compiling every module ahead takes longer than the install, and most are never imported.
.venv/bin/pip install --quiet --no-compile --constraint constraints.txt --editable ".${1:-}"
