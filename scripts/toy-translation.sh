#!/usr/bin/env bash
# The quickstart's translator: teacher, distillation, alignment, student, export and table.
#   scripts/toy-translation.sh DIR      DIR comes from toy_corpus.py
TEXT=${1:?usage: $0 DIR}
source "$(dirname "$0")/lib/recipe.sh" toy-translation
plan prepare teacher:prepare distill:teacher align:distill student:align {model,table}:student
use_one_card
smoke_pairs en xx

# What we add to the paper's method. PAPER=1 leaves it out.
ADDITIONS=(--teacher-init all --nat-rich-inputs --nat-glancing 0.5 --nat-spare-copies 0.5)
if [[ -n "${PAPER:-}" ]]; then ADDITIONS=(--nat-random-positional-start); fi

stage prepare fairseq-ext prepare -s en -t xx --out "$DATA" --vocab-size 600 \
    --train "$TEXT/train" --valid "$TEXT/valid" --test "$TEXT/test"

# With alpha 0 this criterion is label-smoothed cross-entropy, in less time and memory.
stage teacher fairseq-train "$DATA" --user-dir "$PLUGIN" --save-dir "$WORK/teacher" \
    --task translation --arch transformer --criterion unlikelihood_token --ul-alpha 0 --fast-cpu \
    --encoder-layers 2 --encoder-embed-dim 64 --encoder-ffn-embed-dim 256 --encoder-attention-heads 4 \
    --decoder-layers 2 --decoder-embed-dim 64 --decoder-ffn-embed-dim 256 --decoder-attention-heads 4 \
    --encoder-normalize-before --decoder-normalize-before --share-all-embeddings \
    --dropout 0 --max-tokens 1024 \
    --optimizer adam --adam-betas '(0.9,0.98)' --weight-decay 0.01 --clip-norm 1 --lr 5e-3 \
    --lr-scheduler polynomial_decay --warmup-updates 100 --total-num-update 700 --max-update 700
TEACHER="$WORK/teacher/checkpoint_best.pt"

distill_stage distill "$DATA" --teacher "$TEACHER"
stage align fairseq-ext align "$DATA"

stage student fairseq-train "$DATA" --user-dir "$PLUGIN" --save-dir "$WORK/student" \
    --task translation_distill --criterion nat_fertility_loss --teacher "$TEACHER" --fast-cpu \
    --arch nat_fertility_small "${ADDITIONS[@]}" \
    --encoder-layers 2 --encoder-embed-dim 64 --encoder-ffn-embed-dim 256 --encoder-attention-heads 4 \
    --decoder-layers 2 --decoder-embed-dim 64 --decoder-ffn-embed-dim 256 --decoder-attention-heads 4 \
    --encoder-normalize-before --decoder-normalize-before --share-all-embeddings \
    --dropout 0 --max-tokens 1024 \
    --optimizer adam --adam-betas '(0.9,0.98)' --weight-decay 0.01 --clip-norm 1 --lr 3e-3 \
    --lr-scheduler polynomial_decay --warmup-updates 50 --total-num-update 400 --max-update 400

stage model fairseq-ext export "$DATA" --out "$WORK/model" \
    --path "$WORK/student/checkpoint_last.pt" --teacher "$TEACHER"
report table results.json fairseq-ext evaluate-mt "$DATA" --split "${SPLIT:-test}" --json \
    --path "$WORK/student/checkpoint_last.pt" --teacher "$TEACHER" >/dev/null
