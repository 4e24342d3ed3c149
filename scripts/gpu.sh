#!/usr/bin/env bash
# The GPU tests, then the benchmark. With PYTHON set to an interpreter that has the dev extra, nothing is installed.
set -euo pipefail
cd "$(dirname "$0")/.."
python="${PYTHON:-.venv/bin/python}"
[ -n "${PYTHON:-}" ] || scripts/setup.sh "[dev]"
[ -n "${PYTHON:-}" ] || .venv/bin/pip install --quiet --constraint constraints.txt kernels
"$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "torch sees no CUDA device.")'
status=0
# With PREFTUNE_TEST_VLLM set and two GPUs, this sends weights to vLLM over NCCL.
"$python" -m pytest --quiet -m gpu tests/test_real_servers.py || status=$?
export CUDA_VISIBLE_DEVICES="${CUDA_VISIBLE_DEVICES:-0}"
HF_HUB_OFFLINE=1 "$python" -m pytest --quiet -m gpu --numprocesses 4 tests/scoring tests/training tests/sampling || status=$?
"$python" benchmarks/gpu.py "$@"
[ "${1:-}" != --data ] || HF_HUB_OFFLINE=1 "$python" benchmarks/online.py --device cuda --data "$2"
exit "$status"
