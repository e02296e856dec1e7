#!/usr/bin/env bash
# The default student on Multi30k, with one thing changed at a time. It scores the validation split.
# Unlike PAPER=1, the row `paper` has label smoothing, and its positional attention starts at the neighbours.
#   scripts/multi30k-ablation.sh DIR [TEACHER]      as for multi30k.sh
TEXT=${1:?usage: $0 DIR [TEACHER]} UPDATES=${UPDATES:-200} SPLIT=${SPLIT:-valid}
source "$(dirname "$0")/lib/recipe.sh" multi30k-ablation
source "$ROOT/scripts/lib/ready_teacher.sh" "${2:-}"
NEW_STUDENTS=(
    paper references uniform-copy no-positional-attention no-self-mask no-teacher-start repeat-penalty
    1-decoder-start 2-rich-inputs 3-glancing 4-spare-copies
)
TUNED_STUDENTS=(kd rl bp rl+bp+kd)
RUNS=("${NEW_STUDENTS[@]}" "${TUNED_STUDENTS[@]}" beam-targets)
plan "${PLAN[@]}" align:distill align-references:align \
    "${NEW_STUDENTS[@]/%/:align-references}" "${TUNED_STUDENTS[@]/%/:paper}" \
    beam-prepare:align-references beam-distill:beam-prepare beam-align:beam-distill beam-targets:beam-align \
    "table:${RUNS[*]}"

download_multi30k
smoke_pairs en de

stage prepare fairseq-ext prepare -s en -t de --out "$DATA" "${SUBWORDS[@]}" \
    --train "$TEXT/train" --valid "$TEXT/valid" --test "$TEXT/test"

if [[ -z "$TEACHER" ]]; then
    # With alpha 0 this criterion is label-smoothed cross-entropy, in less time and memory.
    stage teacher fairseq-train "$DATA" --user-dir "$PLUGIN" --save-dir "$WORK/teacher" \
        --task translation --arch transformer --criterion unlikelihood_token --ul-alpha 0 --fast-cpu \
        --encoder-layers 3 --encoder-embed-dim 256 --encoder-ffn-embed-dim 1024 --encoder-attention-heads 4 \
        --decoder-layers 3 --decoder-embed-dim 256 --decoder-ffn-embed-dim 1024 --decoder-attention-heads 4 \
        --encoder-normalize-before --decoder-normalize-before --share-all-embeddings \
        --dropout 0.25 --label-smoothing 0.1 --max-tokens 2048 \
        --optimizer adam --adam-betas '(0.9,0.98)' --weight-decay 0.01 --clip-norm 1 --lr 2e-3 \
        --lr-scheduler polynomial_decay --warmup-updates 500 --total-num-update 5400 --max-update 5400
    TEACHER="$WORK/teacher/checkpoint_best.pt"
fi

distill_stage distill "$DATA" --teacher "$TEACHER"
stage align fairseq-ext align "$DATA"
stage align-references fairseq-ext align "$DATA" --targets references

# What all rows share. Of two values for a flag, the later counts.
STUDENT=(
    --user-dir "$PLUGIN" --task translation_distill --criterion nat_fertility_loss
    --arch nat_fertility_small --teacher "$TEACHER" --fast-cpu --disable-validation
    --dropout 0.1 --label-smoothing 0.1 --max-tokens 1536
    --optimizer adam --adam-betas '(0.9,0.98)' --weight-decay 0.01 --clip-norm 1 --lr 1.5e-3
    --lr-scheduler polynomial_decay --warmup-updates 40 --total-num-update "$UPDATES" --max-update "$UPDATES"
)
stage paper fairseq-train "$DATA" --save-dir "$WORK/paper" "${STUDENT[@]}"
stage references fairseq-train "$DATA" --save-dir "$WORK/references" "${STUDENT[@]}" \
    --train-targets references
stage uniform-copy fairseq-train "$DATA" --save-dir "$WORK/uniform-copy" "${STUDENT[@]}" \
    --nat-uniform-copy
stage no-positional-attention fairseq-train "$DATA" --save-dir "$WORK/no-positional-attention" "${STUDENT[@]}" \
    --nat-no-positional-attention
stage no-self-mask fairseq-train "$DATA" --save-dir "$WORK/no-self-mask" "${STUDENT[@]}" \
    --nat-no-self-mask
stage no-teacher-start fairseq-train "$DATA" --save-dir "$WORK/no-teacher-start" "${STUDENT[@]}" \
    --teacher-init none
stage repeat-penalty fairseq-train "$DATA" --save-dir "$WORK/repeat-penalty" "${STUDENT[@]}" \
    --nat-repeat-alpha 1
stage 1-decoder-start fairseq-train "$DATA" --save-dir "$WORK/1-decoder-start" "${STUDENT[@]}" \
    --teacher-init all
stage 2-rich-inputs fairseq-train "$DATA" --save-dir "$WORK/2-rich-inputs" "${STUDENT[@]}" \
    --teacher-init all --nat-rich-inputs
stage 3-glancing fairseq-train "$DATA" --save-dir "$WORK/3-glancing" "${STUDENT[@]}" \
    --teacher-init all --nat-rich-inputs --nat-glancing 0.5
stage 4-spare-copies fairseq-train "$DATA" --save-dir "$WORK/4-spare-copies" "${STUDENT[@]}" \
    --teacher-init all --nat-rich-inputs --nat-glancing 0.5 --nat-spare-copies 0.5

TUNING=(
    "${STUDENT[@]}" --criterion nat_finetune --finetune-from-model "$WORK/paper/checkpoint_last.pt"
    --lr 2e-4 --warmup-updates 10 --total-num-update 40 --max-update 40
)
stage kd fairseq-train "$DATA" --save-dir "$WORK/kd" "${TUNING[@]}" --nat-no-rl --nat-no-bp
stage rl fairseq-train "$DATA" --save-dir "$WORK/rl" "${TUNING[@]}" --nat-no-bp --nat-no-kd
stage bp fairseq-train "$DATA" --save-dir "$WORK/bp" "${TUNING[@]}" --nat-no-rl --nat-no-kd
stage rl+bp+kd fairseq-train "$DATA" --save-dir "$WORK/rl+bp+kd" "${TUNING[@]}"

# A folder holds one set of distilled targets, so those of beam search get another.
stage beam-prepare fairseq-ext prepare -s en -t de --out "$DATA-beam" "${SUBWORDS[@]}" \
    --train "$TEXT/train" --valid "$TEXT/valid" --test "$TEXT/test"
distill_stage beam-distill "$DATA-beam" --teacher "$TEACHER" --beam 4
stage beam-align fairseq-ext align "$DATA-beam"
stage beam-targets fairseq-train "$DATA-beam" --save-dir "$WORK/beam-targets" "${STUDENT[@]}"

PATHS=()
for run in "${RUNS[@]}"; do PATHS+=(--path "$WORK/$run/checkpoint_last.pt"); done
report table results.txt fairseq-ext evaluate-mt "$DATA" --split "$SPLIT" --bootstrap "${PATHS[@]}"
