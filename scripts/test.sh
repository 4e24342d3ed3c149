#!/usr/bin/env bash
# Install everything and run the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh "[dev]"
unset PYTHONDONTWRITEBYTECODE  # the tests start many processes, and each would compile torch again
# In the order of their names. By their number of tests, some of the slowest files would start last.
.venv/bin/python -m pytest --quiet --numprocesses 2 --dist loadfile --no-loadscope-reorder "$@"
