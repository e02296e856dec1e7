#!/usr/bin/env bash
# The quickstart's language model: train it, then cure its repetition.
#   scripts/toy-language.sh DIR      DIR comes from toy_corpus.py
NAME=toy-language TEXT=${1:?usage: $0 DIR}
source "$(dirname "$0")/common.sh"
source "$ROOT/scripts/language_pipeline.sh"

stage prepare preprocess_words "$TEXT"/{train,valid,test}.txt
MODEL=(
    --task language_modeling --arch transformer_lm --dropout 0 --tokens-per-sample 150 --max-tokens 1200
    --decoder-layers 2 --decoder-embed-dim 64 --decoder-ffn-embed-dim 256 --decoder-attention-heads 4
    --decoder-input-dim 64 --decoder-output-dim 64
)
train likelihood "${MODEL[@]}" --criterion cross_entropy $(adam 5e-3 50 900)
train unlikelihood "${MODEL[@]}" --finetune-from-model "$WORK/likelihood/checkpoint_last.pt" \
    "${CURE[@]}" $(adam 2e-3 20 300)

evaluate likelihood unlikelihood --
