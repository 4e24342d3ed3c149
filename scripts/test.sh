#!/usr/bin/env bash
# Install everything and run the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh "[dev]"
unset PYTHONDONTWRITEBYTECODE  # the tests start many processes, and each would compile torch again
.venv/bin/python -m pytest --quiet --numprocesses 2 --dist loadfile "$@"
