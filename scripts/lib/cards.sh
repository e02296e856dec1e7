# The cards that a recipe works on. It sets NODES, CARDS (those of one node) and PRECISION.
if [[ "${PRECISION:-}" != @(|bf16|fp16|fp32) ]]; then stop "PRECISION must be bf16, fp16 or fp32, not $PRECISION"; fi

CARDS=0
if command -v nvidia-smi >/dev/null; then
    FOUND=$(python "$ROOT/scripts/find_cards.py")
    CARDS=${FOUND% *}
    if ((CARDS == 0)); then export CUDA_VISIBLE_DEVICES=; fi
fi
if ((CARDS > 0)); then
    NODES=${SLURM_JOB_NUM_NODES:-1}
    PRECISION=${PRECISION:-${FOUND#* }}
else
    NODES=1
    PRECISION=fp32
fi

# use_one_card: for a model so small that starting more ranks would take longer than training it.
use_one_card() {
    NODES=1
    if ((CARDS > 1)); then CARDS=1; fi
}
