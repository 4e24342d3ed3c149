#!/usr/bin/env bash
# Install the committed code as a wheel and from a git URL, each into a clean environment, and run the quick start
# with each from another folder.
set -euo pipefail
checkout="$(cd "$(dirname "$0")/.." && pwd)"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
git -C "$checkout" archive HEAD examples constraints.txt | tar -x

for way in wheel git; do
  "${PYTHON:-python3}" -m venv "$way"
  package="git+file://$checkout"
  if [ "$way" = wheel ]; then
    wheel/bin/pip wheel --quiet --no-deps --wheel-dir dist "$package"
    package="$(echo dist/preftune-*.whl)"
  fi
  "$way/bin/pip" install --quiet --no-compile --constraint constraints.txt "$package"
  "$way/bin/preftune" --version
  PREFTUNE_CACHE="$scratch/$way/cache" "$way/bin/python" examples/quickstart.py
  test -s runs/quickstart-1/report.html
  rm -r runs
  echo "The install from $way works."
done
