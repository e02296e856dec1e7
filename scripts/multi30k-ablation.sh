#!/usr/bin/env bash
# The paper's student on Multi30k, with one thing changed at a time. It scores the validation split.
#   scripts/multi30k-ablation.sh DIR [TEACHER]      as for multi30k.sh
NAME=multi30k-ablation TEXT=${1:?usage: $0 DIR [TEACHER]} TEACHER=${2:-} SPLIT=${SPLIT:-valid}
source "$(dirname "$0")/multi30k_settings.sh"

RUNS=()
row() {
    RUNS+=("$1")
    student "$1" --disable-validation $(adam 1.5e-3 40 "${UPDATES:-200}") "${@:2}"
}
tuned() {
    row "$@" --criterion nat_finetune --finetune-from-model "$WORK/paper/checkpoint_last.pt" \
        $(adam 2e-4 10 40)
}

prepare_and_teach
stage distill fairseq-ext distill "$DATA" --teacher "$TEACHER"
stage align fairseq-ext align "$DATA"
stage align-references fairseq-ext align "$DATA" --targets references
row paper
row references --train-targets references
row uniform-copy --nat-uniform-copy
row no-positional-attention --nat-no-positional-attention
row no-self-mask --nat-no-self-mask
row no-teacher-start --teacher-init none
row repeat-penalty --nat-repeat-alpha 1
row 1-decoder-start --teacher-init all
row 2-rich-inputs --teacher-init all --nat-rich-inputs
row 3-glancing --teacher-init all --nat-rich-inputs --nat-glancing 0.5
row 4-spare-copies --teacher-init all --nat-rich-inputs --nat-glancing 0.5 --nat-spare-copies 0.5
tuned kd --nat-no-rl --nat-no-bp
tuned rl --nat-no-bp --nat-no-kd
tuned bp --nat-no-rl --nat-no-kd
tuned rl+bp+kd

# This comes last, since it replaces the greedy targets.
stage distill-beam fairseq-ext distill "$DATA" --teacher "$TEACHER" --beam 4
stage align-beam fairseq-ext align "$DATA"
row beam-targets

{
    evaluate "${RUNS[@]}" -- --nat-bf16
    evaluate "${RUNS[@]}" -- --nat-bf16 --fertility-decoding running --nat-remove-repeats
} | tee "$WORK/results.txt"
