#!/usr/bin/env bash
# WikiText-103 with the settings of Welleck et al.: the paper's four models and its table.
#   scripts/wikitext103.sh DIR
# DIR holds wiki.{train,valid,test}.tokens[.gz], or else the archive is downloaded into it.
# The settings are for 8 GPUs. With N of them, give TRAIN_FLAGS="--update-freq $((24 / N))".
NAME=wikitext103 TEXT=${1:?usage: $0 DIR}
source "$(dirname "$0")/common.sh"
source "$ROOT/scripts/language_pipeline.sh"

if [[ ! -e "$TEXT/wiki.test.tokens" && ! -e "$TEXT/wiki.test.tokens.gz" ]]; then
    download https://dl.fbaipublicfiles.com/fairseq/data/wikitext-103-v1.zip "$TEXT/wikitext-103-v1.zip"
    for split in train valid test; do
        unzip -p "$TEXT/wikitext-103-v1.zip" "wikitext-103/wiki.$split.tokens" >"$TEXT/partial"
        mv "$TEXT/partial" "$TEXT/wiki.$split.tokens"
    done
fi
stage prepare preprocess_words "$TEXT"/wiki.{train,valid,test}.tokens

SIZE=(--decoder-{layers=16,embed-dim=1024,ffn-embed-dim=4096,attention-heads=8} --fp16)
if [[ -n "${SMOKE:-}" ]]; then SIZE=(--decoder-{layers=1,{embed,ffn-embed,input,output}-dim=16}); fi
MODEL=(
    --task language_modeling --arch transformer_lm_big "${SIZE[@]}"
    --dropout 0.1 --attention-dropout 0 --activation-dropout 0.1
    --tokens-per-sample 1536 --max-tokens 1536 --update-freq 3 --optimizer nag --clip-norm 0.1
)
SCRATCH=(
    --criterion unlikelihood_token --lr-scheduler cosine --lr 1 --min-lr 1e-4 --t-mult 2
    --lr-period-updates 270000 --lr-shrink 0.75 --warmup-updates 16000 --warmup-init-lr 1e-7
    --max-update 286000 --save-interval-updates 10000 --keep-interval-updates 1
)
TUNING=(--criterion unlikelihood_seq --ul-seq-rate 0.5 --lr 1e-2 --max-update 1500)

train likelihood "${MODEL[@]}" "${SCRATCH[@]}" --ul-alpha 0
train token "${MODEL[@]}" "${SCRATCH[@]}" --ul-alpha 1
train sequence "${MODEL[@]}" "${TUNING[@]}" --ul-alpha 0 \
    --finetune-from-model "$WORK/likelihood/checkpoint_best.pt"
train both "${MODEL[@]}" "${TUNING[@]}" --ul-alpha 1 \
    --finetune-from-model "$WORK/token/checkpoint_best.pt"

evaluate likelihood token sequence both -- --search all
