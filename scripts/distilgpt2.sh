#!/usr/bin/env bash
# Cure distilgpt2's repetition on WikiText-2, beside a control that sees the same tokens.
#   scripts/distilgpt2.sh DIR
# DIR holds {train,valid,test}.txt[.gz]; what is missing is downloaded into it.
# ROWS=1 adds shorter runs of the paper's methods and of single levers, and the decoding rivals.
# Those take the validation split. ROWS=only makes them alone.
# MODEL and JUDGE name other Hugging Face models. It needs the hf and report extras.
TEXT=${1:?usage: $0 DIR} UPDATES=${UPDATES:-200} JUDGE=${JUDGE:-openai-community/gpt2}
source "$(dirname "$0")/lib/recipe.sh" distilgpt2

LONG_RUNS=(control cured blended)
SHORT_RUNS=(likelihood token sequence both random joint{,-weight,-prefixes,-onsets,-kl} cured-short)
PLAN=(import adapted:import)
if [[ "${ROWS:-}" == only ]]; then
    LONG_RUNS=()
else
    PLAN+=({cured,control}:adapted blended:cured,control table:blended)
fi
if [[ -n "${ROWS:-}" ]]; then
    PLAN+=("${SHORT_RUNS[@]/%/:adapted}" "rows:${SHORT_RUNS[*]} ${LONG_RUNS[*]}" rivals:likelihood)
fi
plan "${PLAN[@]}"

download_wikitext2
stage import fairseq-ext import-hf "${MODEL:-distilbert/distilgpt2}" --out "$DATA" --running-text \
    --train "$TEXT/train.txt" --valid "$TEXT/valid.txt" --test "$TEXT/test.txt"

# What all runs share. Of two values for a flag, the later counts.
COMMON=(
    --user-dir "$PLUGIN" --task language_modeling $(fairseq-ext model-flags "$DATA/model.pt")
    --dropout 0 --attention-dropout 0 --tokens-per-sample 150 --max-tokens 400 --fast-cpu
    --optimizer adam --adam-betas '(0.9,0.98)' --weight-decay 0.01 --clip-norm 1 --lr 1e-4
    --lr-scheduler polynomial_decay --warmup-updates 10 --disable-validation --ul-alpha 0
)
stage adapted fairseq-train "$DATA" --save-dir "$WORK/adapted" "${COMMON[@]}" \
    --finetune-from-model "$DATA/model.pt" --criterion unlikelihood_token \
    --total-num-update 150 --max-update 150

TUNING=(
    "${COMMON[@]}" --finetune-from-model "$WORK/adapted/checkpoint_last.pt" --seed 2
    --criterion unlikelihood_seq
)
# Both losses in each update, and a pairwise penalty on each choice that would repeat a trigram.
CURE=(
    --ul-seq-rate 1 --ul-joint --ul-candidates completion --ul-ngram 3 --ul-detour-prob 0.3
    --ul-pairwise --ul-prefixes-per-row 2 --ul-seq-weight 1.5
)
# WikiText's <unk> is three tokens here. Greedy search loops on it, so its first one is penalised.
if [[ -z "${SMOKE:-}" ]]; then CURE+=(--ul-always-penalize 'Ġ<' --ul-never-penalize 'unk >'); fi

LONG=()
if [[ "${ROWS:-}" != only ]]; then
    stage cured fairseq-train "$DATA" --save-dir "$WORK/cured" "${TUNING[@]}" "${CURE[@]}" \
        --total-num-update "$UPDATES" --max-update "$UPDATES"
    stage control fairseq-train "$DATA" --save-dir "$WORK/control" "${TUNING[@]}" --ul-seq-rate 0 \
        --total-num-update "$UPDATES" --max-update "$UPDATES"
    # Moving the weights part of the way back to the control wins back some perplexity.
    stage blended python "$ROOT/scripts/blend.py" "$WORK/control/checkpoint_last.pt" \
        "$WORK/cured/checkpoint_last.pt" 0.88 "$WORK/blended/checkpoint_last.pt"
    for run in "${LONG_RUNS[@]}"; do LONG+=(--path "$WORK/$run/checkpoint_last.pt"); done
    report table results.txt fairseq-ext evaluate-lm "$DATA" --split "${SPLIT:-test}" --show 2 --html "$WORK/results.html" \
        "${LONG[@]}" --tokens-per-sample 150 --judge "$JUDGE" \
        --prefixes 100 --blocks 150 ${SMOKE:+--prefixes 2 --blocks 2}
fi
if [[ -z "${ROWS:-}" ]]; then exit; fi

SHORT=("${TUNING[@]}" --total-num-update 30 --max-update 30)
stage likelihood fairseq-train "$DATA" --save-dir "$WORK/likelihood" "${SHORT[@]}" --ul-seq-rate 0
stage token fairseq-train "$DATA" --save-dir "$WORK/token" "${SHORT[@]}" \
    --ul-seq-rate 0 --ul-alpha 1
stage sequence fairseq-train "$DATA" --save-dir "$WORK/sequence" "${SHORT[@]}"
stage both fairseq-train "$DATA" --save-dir "$WORK/both" "${SHORT[@]}" --ul-alpha 1
stage random fairseq-train "$DATA" --save-dir "$WORK/random" "${SHORT[@]}" --ul-candidates random
stage joint fairseq-train "$DATA" --save-dir "$WORK/joint" "${SHORT[@]}" --ul-seq-rate 1 --ul-joint
stage joint-weight fairseq-train "$DATA" --save-dir "$WORK/joint-weight" "${SHORT[@]}" \
    --ul-seq-rate 1 --ul-joint --ul-seq-weight 4
stage joint-prefixes fairseq-train "$DATA" --save-dir "$WORK/joint-prefixes" "${SHORT[@]}" \
    --ul-seq-rate 1 --ul-joint --ul-prefixes-per-row 2
stage joint-onsets fairseq-train "$DATA" --save-dir "$WORK/joint-onsets" "${SHORT[@]}" \
    --ul-seq-rate 1 --ul-joint --ul-onsets-only
stage joint-kl fairseq-train "$DATA" --save-dir "$WORK/joint-kl" "${SHORT[@]}" \
    --ul-seq-rate 1 --ul-joint --ul-kl-weight 1
stage cured-short fairseq-train "$DATA" --save-dir "$WORK/cured-short" "${SHORT[@]}" "${CURE[@]}"

PATHS=()
for run in "${SHORT_RUNS[@]}"; do PATHS+=(--path "$WORK/$run/checkpoint_last.pt"); done
report rows rows.txt fairseq-ext evaluate-lm "$DATA" --split valid --show 2 --html "$WORK/rows.html" \
    "${PATHS[@]}" "${LONG[@]}" --tokens-per-sample 150 --judge "$JUDGE" --json \
    --prefixes 24 --blocks 30 ${SMOKE:+--prefixes 2 --blocks 2} >/dev/null
if is_chosen rows; then python "$ROOT/scripts/plot_tradeoff.py" "$WORK/rows.txt" "$WORK/tradeoff.png"; fi
report rivals rivals.txt fairseq-ext evaluate-lm "$DATA" --split valid --show 2 --html "$WORK/rivals.html" \
    --path "$WORK/likelihood/checkpoint_last.pt" --tokens-per-sample 150 --judge "$JUDGE" \
    --search={beam:10,greedy+block:4,top-k:3,top-k:50,nucleus:0.3,nucleus:0.9} \
    --prefixes 24 --blocks 30 ${SMOKE:+--prefixes 2 --blocks 2}
