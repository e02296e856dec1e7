#!/usr/bin/env bash
# The quickstart's translator: teacher, distillation, alignment, student, table.
#   scripts/toy-translation.sh DIR      DIR comes from toy_corpus.py
NAME=toy-translation TEXT=${1:?usage: $0 DIR} TEACHER= SOURCE=en TARGET=xx
source "$(dirname "$0")/common.sh"

PREPARE=(--vocab-size 600)
SIZE=(
    --encoder-layers 2 --encoder-embed-dim 64 --encoder-ffn-embed-dim 256 --encoder-attention-heads 4
    --decoder-layers 2 --decoder-embed-dim 64 --decoder-ffn-embed-dim 256 --decoder-attention-heads 4
    --encoder-normalize-before --decoder-normalize-before --dropout 0 --max-tokens 1024
)
TEACHER_FLAGS=("${SIZE[@]}" $(adam 5e-3 100 1500))
STUDENT_FLAGS=(--arch nat_fertility_small "${SIZE[@]}" $(adam 3e-3 50 600))
source "$ROOT/scripts/translation_pipeline.sh"
