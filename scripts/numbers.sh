#!/usr/bin/env bash
# What the blank is for: a small student on generated years, prices and doubled words.
#   scripts/numbers.sh DIR      the text is written into DIR, unless it is there
TEXT=${1:?usage: $0 DIR} UPDATES=${UPDATES:-1500} SPLIT=${SPLIT:-test}
source "$(dirname "$0")/lib/recipe.sh" numbers
plan prepare align:prepare blank:align table:blank
use_one_card
if [[ ! -e "$(find_text "$TEXT/test.xx")" ]]; then python "$ROOT/scripts/numbers_corpus.py" "$TEXT"; fi
smoke_pairs en xx

# Each source has one right translation, so no teacher is needed.
stage prepare fairseq-ext prepare -s en -t xx --out "$DATA" --vocab-size 120 \
    --train "$TEXT/train" --valid "$TEXT/valid" --test "$TEXT/test"
stage align fairseq-ext align "$DATA"

STUDENT=(--user-dir "$PLUGIN" --task translation_distill --criterion nat_fertility_loss --fast-cpu
    --arch nat_fertility_small --nat-rich-inputs --nat-glancing 0.5 --nat-spare-copies 0.5 --nat-no-self-mask
    --encoder-layers 2 --encoder-embed-dim 64 --encoder-ffn-embed-dim 256 --dropout 0 --max-tokens 1024
    --optimizer adam --adam-betas '(0.9,0.98)' --weight-decay 0.01 --clip-norm 1 --lr 5e-3
    --lr-scheduler polynomial_decay --warmup-updates 50 --total-num-update "$UPDATES" --max-update "$UPDATES")
stage blank fairseq-train "$DATA" --save-dir "$WORK/blank" "${STUDENT[@]}"

report table results.txt fairseq-ext evaluate-mt "$DATA" --split "$SPLIT" --fertility-decoding running --show 3 \
    --path "$WORK/blank/checkpoint_last.pt"
