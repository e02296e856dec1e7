#!/usr/bin/env bash
# fairseq's own one-pass model against ours, with the same sizes, distilled data and short training.
#   scripts/multi30k-peer.sh DIR [TEACHER]      after multi30k.sh, with the same arguments
TEXT=${1:?usage: $0 DIR [TEACHER]} UPDATES=${UPDATES:-1000} SPLIT=${SPLIT:-test}
source "$(dirname "$0")/lib/switches.sh"
source "$(dirname "$0")/lib/recipe.sh" "multi30k${PAPER:+-paper}"
source "$ROOT/scripts/lib/after_multi30k.sh" "${2:-}"
plan plain-data:align peer:plain-data short:align peer-table:peer,short

ADDITIONS=(--nat-rich-inputs --nat-glancing 0.5 --nat-spare-copies 0.5 --nat-no-self-mask)
if [[ -n "${PAPER:-}" ]]; then ADDITIONS=(--nat-random-positional-start); fi
BOTH=(
    --encoder-layers 3 --encoder-embed-dim 256 --encoder-ffn-embed-dim 1024 --encoder-attention-heads 4
    --decoder-layers 3 --decoder-embed-dim 256 --decoder-ffn-embed-dim 1024 --decoder-attention-heads 4
    --encoder-normalize-before --decoder-normalize-before --share-all-embeddings
    --dropout 0 --label-smoothing 0.1 --max-tokens 1536 --disable-validation
    --optimizer adam --adam-betas '(0.9,0.98)' --weight-decay 0.01 --clip-norm 1 --lr 1.5e-3
    --lr-scheduler polynomial_decay --warmup-updates 100 --total-num-update "$UPDATES" --max-update "$UPDATES"
)

stage plain-data fairseq-ext export-data "$DATA" --out "$WORK/plain-data"
stage peer python "$ROOT/benchmarks/peer.py" "$TEACHER" "$WORK/plain-data/" --save-dir "$WORK/peer" "${BOTH[@]}"
stage short fairseq-train "$DATA" --user-dir "$PLUGIN" --save-dir "$WORK/short" \
    --task translation_distill --criterion nat_fertility_loss --arch nat_fertility_small --fast-cpu \
    --teacher "$TEACHER" --teacher-init all "${ADDITIONS[@]}" "${BOTH[@]}"

table() {
    announce peer-table fairseq-generate "$DATA" --user-dir "$PLUGIN" --gen-subset "$SPLIT" --task translation_lev \
        --path "$WORK/peer/checkpoint_last.pt" --iter-decode-max-iter 0 --beam 1 --batch-size 1 \
        >"$WORK/translation_lev.$SPLIT"
    # --nat-remove-repeats is for the peer's text, which it helps.
    announce peer-table fairseq-ext evaluate-mt "$DATA" --split "$SPLIT" --bootstrap \
        --path "$WORK/short/checkpoint_last.pt" --compare "$WORK/translation_lev.$SPLIT" --nat-remove-repeats "$@"
}
report peer-table peer.txt table
