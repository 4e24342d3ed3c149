#!/usr/bin/env bash
# Rewrite constraints.txt, after a change to pyproject.toml. Versions stay as they are where they can.
# Arguments go to `uv pip compile`: --upgrade-package NAME moves one package, and --upgrade all of them.
set -euo pipefail
cd "$(dirname "$0")/.."
torch="torch==2.13.0"  # the version that the benchmarks were measured with; --upgrade leaves it
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
"${PYTHON:-python3}" -m pip install --quiet --target "$scratch/uv" uv
cp constraints.txt "$scratch/lock.txt"
# hatchling and editables are what pip installs to build preftune itself.
printf '%s\n' "$torch" hatchling editables |
  "$scratch/uv/bin/uv" pip compile pyproject.toml - --extra dev --universal --python-version 3.11 \
    --quiet --no-header --no-annotate --output-file "$scratch/lock.txt" "$@"
{
  echo "# Every version that scripts/setup.sh installs. scripts/lock.sh writes this file."
  echo "# pyproject.toml has the ranges that users may install."
  # A constraint installs nothing, so a marker matters only where one package has several versions.
  awk -F'==' 'NR == FNR { count[$1]++; next } count[$1] == 1 { sub(/ ;.*/, "") } 1' "$scratch/lock.txt" "$scratch/lock.txt"
} > constraints.txt
