#!/usr/bin/env bash
# Run a recipe as a SLURM job. Submit it from an active environment, with OUT on a folder that all nodes share.
#   sbatch scripts/slurm.sh scripts/wikitext103.sh DIR
# The recipe runs once, on the first node, and starts its trainings and distillation through srun.
# It has run only under a mock of srun, and on no real cluster.
#SBATCH --nodes=3
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=24:00:00
#SBATCH --requeue
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1} # In some releases, srun does not inherit it.
exec bash "${1:?usage: sbatch $0 RECIPE ARGUMENT...}" "${@:2}"
