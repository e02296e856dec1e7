#!/usr/bin/env bash
# The quickstart's translator: teacher, distillation, alignment, student, table.
#   scripts/toy-translation.sh DIR      DIR comes from toy_corpus.py
NAME=toy-translation TEXT=${1:?usage: $0 DIR} TEACHER= SOURCE=en TARGET=xx
source "$(dirname "$0")/common.sh"
source "$ROOT/scripts/translation_pipeline.sh"

PREPARE=(--vocab-size 600) DISTILL=() SAMPLES=("${SAMPLES[0]}")
SIZE=(
    --{encoder,decoder}-{layers=2,embed-dim=64,ffn-embed-dim=256,attention-heads=4,normalize-before}
    --share-all-embeddings --dropout 0 --max-tokens 1024
)
TEACHER_FLAGS=("${SIZE[@]}" $(adam 5e-3 100 700))
STUDENT=(--arch nat_fertility_small "${SIZE[@]}")
SCHEDULE=($(adam 3e-3 50 400))
pipeline
