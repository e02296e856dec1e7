#!/usr/bin/env bash
# WikiText-2: the four models of Welleck et al., and our recipe, at a size that suits a CPU.
#   scripts/wikitext.sh DIR
# DIR holds {train,valid,test}.txt[.gz]; what is missing is downloaded into it.
TEXT=${1:?usage: $0 DIR}
source "$(dirname "$0")/lib/recipe.sh" wikitext
source "$ROOT/scripts/lib/papers.sh"
plan prepare {likelihood,token}:prepare sequence:likelihood both:token ours:likelihood table:sequence,both,ours
use_one_card
SMOKE_FLAGS=(--decoder-{layers=1,{embed,ffn-embed,input,output}-dim=12})

download_wikitext2
plain_text 100 {train,valid,test}.txt
stage prepare fairseq-preprocess --only-source --destdir "$DATA" \
    --trainpref "$TEXT/train.txt" --validpref "$TEXT/valid.txt" --testpref "$TEXT/test.txt"

# All five models have these flags. They differ in the criterion, and in where they start.
COMMON=(
    --task language_modeling --arch transformer_lm --share-decoder-input-output-embed
    --decoder-layers 4 --decoder-embed-dim 192 --decoder-ffn-embed-dim 768 --decoder-attention-heads 3
    --decoder-input-dim 192 --decoder-output-dim 192 --dropout 0.1 --fast-cpu
    --tokens-per-sample 512 --max-tokens 1536
    --optimizer adam --adam-betas '(0.9,0.98)' --weight-decay 0.1 --clip-norm 1 --lr-scheduler polynomial_decay
    --save-interval-updates 400 --keep-interval-updates 1 --disable-validation
)
FROM_SCRATCH=(--lr 2.5e-3 --warmup-updates 300 --total-num-update 6800 --max-update 6800)

stage likelihood fairseq-train "$DATA" --user-dir "$PLUGIN" --save-dir "$WORK/likelihood" "${COMMON[@]}" \
    --criterion unlikelihood_token --ul-alpha 0 "${FROM_SCRATCH[@]}"

stage token fairseq-train "$DATA" --user-dir "$PLUGIN" --save-dir "$WORK/token" "${COMMON[@]}" \
    --criterion unlikelihood_token --ul-alpha 1 "${FROM_SCRATCH[@]}"

# With more, so small a model learns to dodge the penalty, by writing words of which it is unsure.
FINE_TUNING=(--lr 1e-4 --warmup-updates 10 --total-num-update 200 --max-update 200)

stage sequence fairseq-train "$DATA" --user-dir "$PLUGIN" --save-dir "$WORK/sequence" "${COMMON[@]}" \
    --criterion unlikelihood_seq --ul-alpha 0 "${FINE_TUNING[@]}" \
    --finetune-from-model "$WORK/likelihood/checkpoint_last.pt"

stage both fairseq-train "$DATA" --user-dir "$PLUGIN" --save-dir "$WORK/both" "${COMMON[@]}" \
    --criterion unlikelihood_seq --ul-alpha 1 "${FINE_TUNING[@]}" \
    --finetune-from-model "$WORK/token/checkpoint_last.pt"

# Both losses in each update, and a pairwise penalty on each choice that would repeat a trigram.
stage ours fairseq-train "$DATA" --user-dir "$PLUGIN" --save-dir "$WORK/ours" "${COMMON[@]}" \
    --criterion unlikelihood_seq --ul-alpha 0 "${FINE_TUNING[@]}" \
    --ul-seq-rate 1 --ul-joint --ul-candidates completion --ul-ngram 3 --ul-pairwise --ul-seq-weight 1.5 \
    --finetune-from-model "$WORK/likelihood/checkpoint_last.pt"

table() {
    local run paths=()
    for run in likelihood token sequence both ours; do paths+=(--path "$WORK/$run/checkpoint_last.pt"); done
    announce table fairseq-ext evaluate-lm "$DATA" --split "${SPLIT:-test}" --bootstrap --show 2 --html "$WORK/results.html" \
        "${paths[@]}" --search greedy --search beam:10 --prefixes 500 ${SMOKE:+--prefixes 2 --blocks 2} "$@"
    unlikelihood_figures
}
report table results.txt table
