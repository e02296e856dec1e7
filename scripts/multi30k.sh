#!/usr/bin/env bash
# Multi30k, English to German: from raw text to a BLEU table.
#   scripts/multi30k.sh DIR [TEACHER]
# DIR holds {train,valid,test}.{en,de}[.gz]; what is missing is downloaded into it.
# TEACHER is a checkpoint, or a folder with teacher.pt. Beside it lie dict.txt and sentencepiece.model.
NAME=multi30k TEXT=${1:?usage: $0 DIR [TEACHER]} TEACHER=${2:-} SOURCE=en TARGET=de
source "$(dirname "$0")/common.sh"

ORIGIN=https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d/data/task1/raw
for lang in en de; do
    download "$ORIGIN/train.$lang.gz" "$TEXT/train.$lang.gz"
    download "$ORIGIN/val.$lang.gz" "$TEXT/valid.$lang.gz"
    download "$ORIGIN/test_2016_flickr.$lang.gz" "$TEXT/test.$lang.gz"
done

PREPARE=(--vocab-size 8000)
if [[ -d "$TEACHER" ]]; then TEACHER="$TEACHER/teacher.pt"; fi
if [[ -n "$TEACHER" ]]; then
    BESIDE=$(dirname "$TEACHER")
    PREPARE=(--sentencepiece "$BESIDE/sentencepiece.model" --dict "$BESIDE/dict.txt")
fi

TEACHER_FLAGS=(
    --encoder-layers 3 --encoder-embed-dim 256 --encoder-ffn-embed-dim 1024 --encoder-attention-heads 4
    --decoder-layers 3 --decoder-embed-dim 256 --decoder-ffn-embed-dim 1024 --decoder-attention-heads 4
    --encoder-normalize-before --decoder-normalize-before
    --dropout 0.25 --label-smoothing 0.1 --max-tokens 2048 $(adam 2e-3 500 5400)
)
STUDENT_FLAGS=(
    --arch nat_fertility_small --dropout 0.1 --label-smoothing 0.1 --max-tokens 1536
    $(adam 1.5e-3 150 "${UPDATES:-2400}")
)
source "$ROOT/scripts/translation_pipeline.sh"
