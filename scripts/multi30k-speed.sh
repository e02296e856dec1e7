#!/usr/bin/env bash
# BLEU against speed: our students, and in CTranslate2 the teacher and a student with one decoder layer.
#   scripts/multi30k-speed.sh DIR [TEACHER]      after multi30k.sh, with the same arguments
# It needs the test extra. By default the rival has as many updates as each of our students.
TEXT=${1:?usage: $0 DIR [TEACHER]} UPDATES=${UPDATES:-4500} SPLIT=${SPLIT:-test}
source "$(dirname "$0")/lib/recipe.sh" multi30k
source "$ROOT/scripts/lib/after_multi30k.sh" "${2:-}"
plan shallow:align speed:shallow,student,fast

# With alpha 0 this criterion is label-smoothed cross-entropy, in less time and memory.
stage shallow fairseq-train "$DATA" --user-dir "$PLUGIN" --save-dir "$WORK/shallow" \
    --task translation_distill --arch transformer --criterion unlikelihood_token --ul-alpha 0 --fast-cpu \
    --teacher "$TEACHER" --teacher-init all \
    --encoder-layers 3 --encoder-embed-dim 256 --encoder-ffn-embed-dim 1024 --encoder-attention-heads 4 \
    --decoder-layers 1 --decoder-embed-dim 256 --decoder-ffn-embed-dim 1024 --decoder-attention-heads 4 \
    --encoder-normalize-before --decoder-normalize-before --share-all-embeddings \
    --dropout 0 --label-smoothing 0.1 --max-tokens 2048 --save-interval-updates 500 --keep-interval-updates 1 \
    --optimizer adam --adam-betas '(0.9,0.98)' --weight-decay 0.01 --clip-norm 1 --lr 2e-3 \
    --lr-scheduler polynomial_decay --warmup-updates 150 --total-num-update "$UPDATES" --max-update "$UPDATES"

TIMING=(--singles 100 --max-tokens 256 1024 4096 --npd 10 --rounds 5 --only int8) # Each side is fastest in int8.
if [[ -n "${SMOKE:-}" ]]; then TIMING=(--singles 1 --batched 1 --rounds 1 --npd --only '^(fast student|shallow student, greedy), (ONNX, )?int8[^,]*(, linked.*)?$'); fi
report speed speed.txt python "$ROOT/benchmarks/translation.py" "$DATA" "$TEACHER" "$WORK/student/checkpoint_last.pt" \
    --fast "$WORK/fast/checkpoint_last.pt" --shallow "$WORK/shallow/checkpoint_last.pt" \
    --split "$SPLIT" --device cpu --plot "$WORK/frontier.png" "${TIMING[@]}"
