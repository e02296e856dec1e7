#!/usr/bin/env bash
# The quickstart's language model: train it, then cure its repetition.
#   scripts/toy-language.sh DIR      DIR comes from toy_corpus.py
TEXT=${1:?usage: $0 DIR}
source "$(dirname "$0")/lib/recipe.sh" toy-language
plan prepare likelihood:prepare unlikelihood:likelihood table:unlikelihood
use_one_card

plain_text 100 {train,valid,test}.txt
stage prepare fairseq-preprocess --only-source --destdir "$DATA" \
    --trainpref "$TEXT/train.txt" --validpref "$TEXT/valid.txt" --testpref "$TEXT/test.txt"

stage likelihood fairseq-train "$DATA" --user-dir "$PLUGIN" --save-dir "$WORK/likelihood" \
    --task language_modeling --arch transformer_lm --dropout 0 --tokens-per-sample 150 --max-tokens 1200 \
    --decoder-layers 2 --decoder-embed-dim 64 --decoder-ffn-embed-dim 256 --decoder-attention-heads 4 \
    --decoder-input-dim 64 --decoder-output-dim 64 \
    --criterion cross_entropy \
    --optimizer adam --adam-betas '(0.9,0.98)' --weight-decay 0.01 --clip-norm 1 --lr 5e-3 \
    --lr-scheduler polynomial_decay --warmup-updates 50 --total-num-update 900 --max-update 900

# Both losses in each update, and a pairwise penalty on each choice that would repeat a trigram.
stage unlikelihood fairseq-train "$DATA" --user-dir "$PLUGIN" --save-dir "$WORK/unlikelihood" \
    --task language_modeling --arch transformer_lm --dropout 0 --tokens-per-sample 150 --max-tokens 1200 \
    --decoder-layers 2 --decoder-embed-dim 64 --decoder-ffn-embed-dim 256 --decoder-attention-heads 4 \
    --decoder-input-dim 64 --decoder-output-dim 64 \
    --finetune-from-model "$WORK/likelihood/checkpoint_last.pt" \
    --criterion unlikelihood_seq --ul-alpha 0 --ul-seq-rate 1 --ul-joint \
    --ul-candidates completion --ul-ngram 3 --ul-detour-prob 0.3 --ul-pairwise --ul-seq-weight 5 \
    --optimizer adam --adam-betas '(0.9,0.98)' --weight-decay 0.01 --clip-norm 1 --lr 2e-3 \
    --lr-scheduler polynomial_decay --warmup-updates 20 --total-num-update 300 --max-update 300

report table results.json fairseq-ext evaluate-lm "$DATA" --split "${SPLIT:-test}" --json --html "$WORK/results.html" \
    --path "$WORK/likelihood/checkpoint_last.pt" --path "$WORK/unlikelihood/checkpoint_last.pt" \
    ${SMOKE:+--prefixes 2 --blocks 2} >/dev/null
