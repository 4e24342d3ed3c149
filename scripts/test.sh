#!/usr/bin/env bash
# Install everything and run the tests. Arguments go to pytest.
# With --quick as the first argument, run only the tests that tests/quick.txt lists.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh "[dev]"
if [ "${1:-}" = --quick ]; then
  shift
  set -- @tests/quick.txt "$@"
fi
unset PYTHONDONTWRITEBYTECODE  # the tests start many processes, and each would compile torch again
# In the order of their names. By their number of tests, some of the slowest files would start last.
.venv/bin/python -m pytest --quiet --numprocesses 2 --dist loadfile --no-loadscope-reorder "$@"
