#!/usr/bin/env bash
# Cure a Hugging Face chat model of looping, from prompts alone; compare it with the free rivals;
# and export it.
#   scripts/chat.sh MODEL DIR
# DIR holds train.jsonl[.gz], and may hold test.jsonl and valid.jsonl. If it has no prompts, those of
# Self-Instruct are downloaded into it. If it lacks the split to score, every fifth prompt is held out.
# SENTENCES names a file of sentences for the copying tests. It needs the hf and report extras.
MODEL=${1:?usage: $0 MODEL DIR} TEXT=${2:?usage: $0 MODEL DIR}
UPDATES=${UPDATES:-186} SPLIT=${SPLIT:-test}
source "$(dirname "$0")/lib/recipe.sh" chat

if [[ ! -e "$(find_text "$TEXT/train.jsonl")" ]]; then download_instructions; fi
SPLITS=() TRAIN=$(find_text "$TEXT/train.jsonl")
for split in valid test; do
    if [[ -e "$(find_text "$TEXT/$split.jsonl")" ]]; then SPLITS+=("--$split" "$TEXT/$split.jsonl"); fi
done
if [[ ! -e "$(find_text "$TEXT/$SPLIT.jsonl")" ]]; then
    read_text "$TRAIN" | awk 'NF && ++n % 5 == 0' >"$WORK/held-out.jsonl"
    # Blank lines stand in for them, so that a message names the right line.
    read_text "$TRAIN" | awk '{ print NF && ++n % 5 == 0 ? "" : $0 }' >"$WORK/kept.jsonl"
    SPLITS+=("--$SPLIT" "$WORK/held-out.jsonl") TRAIN="$WORK/kept.jsonl"
fi
stage import fairseq-ext import-hf "$MODEL" --out "$DATA" --train "$TRAIN" "${SPLITS[@]}"

# With --ul-seq-rate 1 it learns from its own answers alone, also where the file gives answers.
SMOKE_FLAGS=(--answers-at-once 6 --ul-continuation-length 24)
stage cured fairseq-train "$DATA" --save-dir "$WORK/cured" --user-dir "$PLUGIN" --task chat \
    --finetune-from-model "$DATA/model.pt" $(fairseq-ext model-flags "$DATA/model.pt") \
    --criterion unlikelihood_seq --ul-seq-rate 1 --ul-seq-weight 2 --quotations 2 \
    --sampled-opening 8 --lora-rank 16 --batch-size 8 --fast-cpu \
    --optimizer adam --adam-betas '(0.9,0.98)' --clip-norm 1 --lr 5e-4 \
    --lr-scheduler polynomial_decay --warmup-updates 10 --total-num-update "$UPDATES" \
    --max-update "$UPDATES" --disable-validation --log-interval 8 \
    --save-interval-updates 8 --keep-interval-updates 1
CURED="$WORK/cured/checkpoint_last.pt"
stage export fairseq-ext export-hf "$DATA" --path "$CURED" --out "$WORK/model"
stage export-adapter fairseq-ext export-hf "$DATA" --path "$CURED" --out "$WORK/adapter" --adapter

# into FILE COMMAND...: keep what the command prints.
into() { "${@:2}" >"$1"; }

ROWS=(
    --path "$DATA/model.pt" --path "$CURED"
    --rival greedy+repetition_penalty:1.2 --rival greedy+block:4 --rival greedy+block-own:10
    ${SMOKE:+--prefixes 5}
)
stage answers into "$WORK/answers.txt" fairseq-ext evaluate-lm "$DATA" --split "$SPLIT" \
    "${ROWS[@]}" --show 5 --html "$WORK/answers.html" ${SMOKE:+--continuation-length 24}
for kind in sentences passages; do
    python "$ROOT/scripts/copy_prompts.py" $kind 50 ${SENTENCES:+"$SENTENCES"} >"$WORK/$kind.jsonl"
    stage $kind into "$WORK/$kind.txt" fairseq-ext evaluate-lm "$DATA" "${ROWS[@]}" \
        --prompts "$WORK/$kind.jsonl" --html "$WORK/$kind.html" --continuation-length 100 \
        ${SMOKE:+--continuation-length 24}
done
cat "$WORK/answers.txt"
for kind in sentences passages; do
    printf '\nCopying %s; "holds" is the share of right copies.\n\n' $kind
    sed -n '/^Answers/,$p' "$WORK/$kind.txt"
done
printf '\nThe cured model is in %s, and its adapter alone in %s.\n' "$WORK/model" "$WORK/adapter"
