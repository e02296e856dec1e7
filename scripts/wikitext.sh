#!/usr/bin/env bash
# WikiText-2: train a small language model, then cure its repetition. It suits a CPU.
#   scripts/wikitext.sh DIR
# DIR holds {train,valid,test}.txt[.gz]; what is missing is downloaded into it.
NAME=wikitext TEXT=${1:?usage: $0 DIR}
source "$(dirname "$0")/common.sh"
source "$ROOT/scripts/language_pipeline.sh"

download_wikitext2
stage prepare preprocess_words "$TEXT"/{train,valid,test}.txt

# At this width a full softmax over 33,280 words would be nine tenths of the work.
CUTOFFS=2000,8000
if [[ -n "${SMOKE:-}" ]]; then CUTOFFS=20,40; fi
MODEL=(
    --task language_modeling --arch transformer_lm --dropout 0 --tokens-per-sample 150 --max-tokens 1200
    --decoder-layers 2 --decoder-embed-dim 128 --decoder-ffn-embed-dim 512 --decoder-attention-heads 4
    --decoder-input-dim 128 --decoder-output-dim 128
    --adaptive-softmax-cutoff $CUTOFFS --adaptive-softmax-factor 2 --tie-adaptive-weights
    --adaptive-input --adaptive-input-cutoff $CUTOFFS --adaptive-input-factor 2
)
train likelihood "${MODEL[@]}" --criterion adaptive_loss --ddp-backend legacy_ddp --disable-validation $(adam 3e-3 200 2400)
train unlikelihood "${MODEL[@]}" --finetune-from-model "$WORK/likelihood/checkpoint_last.pt" \
    "${CURE[@]}" --disable-validation $(adam 5e-4 10 120)

evaluate likelihood unlikelihood -- --prefixes 256 --blocks 400
