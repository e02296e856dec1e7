#!/usr/bin/env bash
# fairseq's own one-pass model, with the size, distilled data and updates of our student's first round.
#   scripts/multi30k-peer.sh DIR [TEACHER]      after multi30k.sh, with the same arguments
NAME=multi30k TEXT=${1:?usage: $0 DIR [TEACHER]} TEACHER=${2:-}
source "$(dirname "$0")/multi30k_settings.sh"
prepare_and_teach

stage peer python "$ROOT/benchmarks/peer.py" "$TEACHER" "$DATA" --save-dir "$WORK/peer" \
    --log-format simple --no-epoch-checkpoints --num-workers 0 --disable-validation \
    "${SIZE[@]}" "${BATCHES[@]}" "${SCHEDULE[@]}" "${TINY[@]}" ${TRAIN_FLAGS:-} ${SMOKE:+--max-update 2}

OUTPUT="$WORK/translation_lev.${SPLIT:-test}"
fairseq-generate "$DATA" --user-dir "$PLUGIN" --gen-subset "${SPLIT:-test}" --task translation_lev \
    --path "$WORK/peer/checkpoint_last.pt" --iter-decode-max-iter 0 --beam 1 --batch-size 1 >"$OUTPUT"
evaluate student -- --compare "$OUTPUT" "${DECODING[@]}" | tee "$WORK/peer.txt"
