#!/bin/bash
# Full tuning of a 70B model on four nodes of eight GPUs. docs/parallel.md explains the parallel settings.
#
#     sbatch examples/slurm.sbatch MODEL DATA RUN_FOLDER
#
# Submit the same line again to go on from the last checkpoint. Every node must see all three paths.
#SBATCH --job-name=preftune
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue

set -euo pipefail
model=${1:?name a model} data=${2:?name a data file} out=${3:?name a run folder}

# All processes read one token cache.
export PREFTUNE_CACHE=${PREFTUNE_CACHE:-$PWD/preftune-cache}
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# train.max_time ends the run in good order before Slurm's limit. On pre-emption Slurm sends SIGTERM, and
# --shutdown-timeout is how long torchrun then lets the processes save; the cluster's own grace time applies too.
srun --kill-on-bad-exit=1 torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node 8 --shutdown-timeout 600 \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:29500" --rdzv-id "$SLURM_JOB_ID" \
    -m preftune train --model "$model" --data "$data" --out "$out" --resume \
    parallel.tensor=8 parallel.sequence=true \
    model.recompute=true train.pack_tokens=16384 train.batch_size=128 train.max_time=3h45m
