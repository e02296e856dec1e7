#!/usr/bin/env bash
# WikiText-103 with the settings of Welleck et al.: the paper's four models and its table.
#   scripts/wikitext103.sh DIR
# DIR holds wiki.{train,valid,test}.tokens[.gz|.bz2|.xz], or else the archive is downloaded into it.
TEXT=${1:?usage: $0 DIR}
source "$(dirname "$0")/lib/recipe.sh" wikitext103
source "$ROOT/scripts/lib/papers.sh"
plan prepare {likelihood,token}:prepare sequence:likelihood both:token table:sequence,both

UPDATE_FREQ=24 # The authors' update has 3 batches on each of 8 GPUs.
SMOKE_FLAGS=(--update-freq 1)

for split in train valid test; do
    gather "wiki.$split.tokens" unpack https://wikitext.smerity.com/wikitext-103-v1.zip \
        "wikitext-103/wiki.$split.tokens"
done
plain_text 100 wiki.{train,valid,test}.tokens
stage prepare fairseq-preprocess --only-source --destdir "$DATA" \
    --trainpref "$TEXT/wiki.train.tokens" --validpref "$TEXT/wiki.valid.tokens" --testpref "$TEXT/wiki.test.tokens"

SIZE=(--decoder-layers 16 --decoder-embed-dim 1024 --decoder-ffn-embed-dim 4096 --decoder-attention-heads 8)
if [[ -n "${SMOKE:-}" ]]; then SIZE=(--decoder-{layers=1,{embed,ffn-embed,input,output}-dim=16}); fi
MODEL=(
    --task language_modeling --arch transformer_lm_big "${SIZE[@]}"
    --dropout 0.1 --attention-dropout 0 --activation-dropout 0.1
    --tokens-per-sample 1536 --max-tokens 1536 --optimizer nag --clip-norm 0.1
    --best-checkpoint-metric nll_loss
)

stage likelihood fairseq-train "$DATA" --user-dir "$PLUGIN" --save-dir "$WORK/likelihood" "${MODEL[@]}" \
    --criterion unlikelihood_token --ul-alpha 0 \
    --lr-scheduler cosine --lr 1 --min-lr 1e-4 --t-mult 2 --lr-period-updates 270000 --lr-shrink 0.75 \
    --warmup-updates 16000 --warmup-init-lr 1e-7 --max-update 286000 \
    --save-interval-updates 10000 --keep-interval-updates 1

stage token fairseq-train "$DATA" --user-dir "$PLUGIN" --save-dir "$WORK/token" "${MODEL[@]}" \
    --criterion unlikelihood_token --ul-alpha 1 \
    --lr-scheduler cosine --lr 1 --min-lr 1e-4 --t-mult 2 --lr-period-updates 270000 --lr-shrink 0.75 \
    --warmup-updates 16000 --warmup-init-lr 1e-7 --max-update 286000 \
    --save-interval-updates 10000 --keep-interval-updates 1

stage sequence fairseq-train "$DATA" --user-dir "$PLUGIN" --save-dir "$WORK/sequence" "${MODEL[@]}" \
    --criterion unlikelihood_seq --ul-alpha 0 --ul-seq-rate 0.5 \
    --lr-scheduler cosine --lr 1e-2 --min-lr 1e-4 --lr-period-updates 270000 --max-update 1500 \
    --save-interval-updates 100 --keep-interval-updates 1 \
    --finetune-from-model "$WORK/likelihood/checkpoint_best.pt"

stage both fairseq-train "$DATA" --user-dir "$PLUGIN" --save-dir "$WORK/both" "${MODEL[@]}" \
    --criterion unlikelihood_seq --ul-alpha 1 --ul-seq-rate 0.5 \
    --lr-scheduler cosine --lr 1e-2 --min-lr 1e-4 --lr-period-updates 270000 --max-update 1500 \
    --save-interval-updates 100 --keep-interval-updates 1 \
    --finetune-from-model "$WORK/token/checkpoint_best.pt"

table() {
    announce table fairseq-ext evaluate-lm "$DATA" --split "${SPLIT:-test}" --show 2 --html "$WORK/results.html" \
        --path "$WORK/likelihood/checkpoint_best.pt" --path "$WORK/token/checkpoint_best.pt" \
        --path "$WORK/sequence/checkpoint_best.pt" --path "$WORK/both/checkpoint_best.pt" \
        --search all --search beam:10+block:4 ${SMOKE:+--prefixes 2 --blocks 2} "$@"
    unlikelihood_figures
}
report table results.txt table
