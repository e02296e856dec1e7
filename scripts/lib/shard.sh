# Run one shard of a command, on a card of its own.
#   bash shard.sh NUMBER COMMAND...      NUMBER counts from 0, or is `slurm` for that of srun's task
set -euo pipefail

shard=$1
card=$1
if [[ "$1" == slurm ]]; then
    shard=$SLURM_PROCID
    card=$SLURM_LOCALID
fi
if [[ -n "${CUDA_VISIBLE_DEVICES:-}" ]]; then
    IFS=, read -ra visible <<<"$CUDA_VISIBLE_DEVICES"
    card=${visible[card]}
fi
CUDA_VISIBLE_DEVICES=$card exec "${@:2}" --shard-id "$shard"
