#!/usr/bin/env bash
# WikiText-2: train a small language model, then cure its repetition. It suits a CPU.
#   scripts/wikitext.sh DIR
# DIR holds {train,valid,test}.txt[.gz]; what is missing is downloaded into it.
TEXT=${1:?usage: $0 DIR}
source "$(dirname "$0")/lib/recipe.sh" wikitext
SMOKE_FLAGS=(--adaptive-softmax-cutoff 20,40 --adaptive-input-cutoff 20,40)

download_wikitext2
plain_text 100 {train,valid,test}.txt
stage prepare fairseq-preprocess --only-source --destdir "$DATA" \
    --trainpref "$TEXT/train.txt" --validpref "$TEXT/valid.txt" --testpref "$TEXT/test.txt"

# At this width a full softmax over 33,280 words would be nine tenths of the work.
stage likelihood fairseq-train "$DATA" --user-dir "$PLUGIN" --save-dir "$WORK/likelihood" \
    --task language_modeling --arch transformer_lm --dropout 0 --tokens-per-sample 150 --max-tokens 1200 \
    --decoder-layers 2 --decoder-embed-dim 128 --decoder-ffn-embed-dim 512 --decoder-attention-heads 4 \
    --decoder-input-dim 128 --decoder-output-dim 128 \
    --adaptive-softmax-cutoff 2000,8000 --adaptive-softmax-factor 2 --tie-adaptive-weights \
    --adaptive-input --adaptive-input-cutoff 2000,8000 --adaptive-input-factor 2 --disable-validation \
    --criterion adaptive_loss --ddp-backend legacy_ddp \
    --optimizer adam --adam-betas '(0.9,0.98)' --weight-decay 0.01 --clip-norm 1 --lr 3e-3 \
    --lr-scheduler polynomial_decay --warmup-updates 200 --total-num-update 2400 --max-update 2400

# Both losses in each update, and a pairwise penalty on each choice that would repeat a trigram.
stage unlikelihood fairseq-train "$DATA" --user-dir "$PLUGIN" --save-dir "$WORK/unlikelihood" \
    --task language_modeling --arch transformer_lm --dropout 0 --tokens-per-sample 150 --max-tokens 1200 \
    --decoder-layers 2 --decoder-embed-dim 128 --decoder-ffn-embed-dim 512 --decoder-attention-heads 4 \
    --decoder-input-dim 128 --decoder-output-dim 128 \
    --adaptive-softmax-cutoff 2000,8000 --adaptive-softmax-factor 2 --tie-adaptive-weights \
    --adaptive-input --adaptive-input-cutoff 2000,8000 --adaptive-input-factor 2 --disable-validation \
    --finetune-from-model "$WORK/likelihood/checkpoint_last.pt" \
    --criterion unlikelihood_seq --ul-alpha 0 --ul-seq-rate 1 --ul-joint \
    --ul-candidates completion --ul-ngram 3 --ul-detour-prob 0.3 --ul-pairwise \
    --optimizer adam --adam-betas '(0.9,0.98)' --weight-decay 0.01 --clip-norm 1 --lr 5e-4 \
    --lr-scheduler polynomial_decay --warmup-updates 10 --total-num-update 120 --max-update 120

fairseq-ext evaluate-lm "$DATA" --split "${SPLIT:-test}" --show 2 --html "$WORK/results.html" \
    --path "$WORK/likelihood/checkpoint_last.pt" --path "$WORK/unlikelihood/checkpoint_last.pt" \
    --prefixes 256 --blocks 400 ${SMOKE:+--prefixes 2 --blocks 2} | tee "$WORK/results.txt"
