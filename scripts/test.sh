#!/usr/bin/env bash
# Install everything and run the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh "[dev]"
.venv/bin/python -m pytest --quiet --numprocesses 2 --dist loadfile "$@"
