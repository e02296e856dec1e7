#!/usr/bin/env bash
# Cure distilgpt2's repetition on WikiText-2, beside a control that sees the same tokens.
#   scripts/distilgpt2.sh DIR
# DIR holds {train,valid,test}.txt[.gz]; what is missing is downloaded into it.
# ROWS=1 adds shorter runs of the paper's methods and of single levers, and the decoding rivals.
# Those take the validation split. ROWS=only makes them alone.
# MODEL and JUDGE name other Hugging Face models. It needs the hf and report extras.
NAME=distilgpt2 TEXT=${1:?usage: $0 DIR}
source "$(dirname "$0")/common.sh"
source "$ROOT/scripts/language_pipeline.sh"

download_wikitext2
stage import fairseq-ext import-hf "${MODEL:-distilbert/distilgpt2}" --out "$DATA" \
    --train "$TEXT/train.txt" --valid "$TEXT/valid.txt" --test "$TEXT/test.txt"
COMMON=(
    --task language_modeling $(fairseq-ext model-flags "$DATA/model.pt") --dropout 0 --attention-dropout 0
    --tokens-per-sample 150 --max-tokens 400 --fast-cpu --disable-validation --ul-alpha 0
)
train adapted "${COMMON[@]}" --finetune-from-model "$DATA/model.pt" --criterion unlikelihood_token \
    $(adam 1e-4 10 150)

# tune RUN UPDATES FLAG...
tune() {
    train "$1" "${COMMON[@]}" --finetune-from-model "$WORK/adapted/checkpoint_last.pt" --seed 2 \
        $(adam 1e-4 10 "$2") --criterion unlikelihood_seq "${@:3}"
}
# WikiText's <unk> is three tokens here. Greedy search loops on it, so its first one is penalised.
UNKNOWN=(--ul-always-penalize 'Ġ<' --ul-never-penalize 'unk >')
if [[ -n "${SMOKE:-}" ]]; then UNKNOWN=(); fi
RECIPE=("${CURE[@]}" "${UNKNOWN[@]}" --ul-prefixes-per-row 2 --ul-seq-weight 1.5)
MEASURE=(--tokens-per-sample 150 --judge "${JUDGE:-openai-community/gpt2}")
LONG=()
if [[ "${ROWS:-}" != only ]]; then
    LONG=(control cured blended)
    tune cured "${UPDATES:-200}" "${RECIPE[@]}"
    tune control "${UPDATES:-200}" --ul-seq-rate 0
    # Moving the weights part of the way back to the control wins back some perplexity.
    stage blended python "$ROOT/scripts/blend.py" "$WORK"/{control,cured}/checkpoint_last.pt 0.88 \
        "$WORK/blended/checkpoint_last.pt"
    evaluate "${LONG[@]}" -- "${MEASURE[@]}" --prefixes 100 --blocks 150
fi
if [[ -z "${ROWS:-}" ]]; then exit; fi

JOINT=(--ul-seq-rate 1 --ul-joint)
tune likelihood 30 --ul-seq-rate 0
tune token 30 --ul-seq-rate 0 --ul-alpha 1
tune sequence 30
tune both 30 --ul-alpha 1
tune random 30 --ul-candidates random
tune joint 30 "${JOINT[@]}"
tune joint-weight 30 "${JOINT[@]}" --ul-seq-weight 4
tune joint-prefixes 30 "${JOINT[@]}" --ul-prefixes-per-row 2
tune joint-onsets 30 "${JOINT[@]}" --ul-onsets-only
tune joint-kl 30 "${JOINT[@]}" --ul-kl-weight 1
tune cured-short 30 "${RECIPE[@]}"

MEASURE+=(--prefixes 24 --blocks 30 --split valid)
REPORT=rows evaluate likelihood token sequence both random joint{,-weight,-prefixes,-onsets,-kl} \
    cured-short "${LONG[@]}" -- "${MEASURE[@]}" --json >/dev/null
python "$ROOT/scripts/plot_tradeoff.py" "$WORK/rows.txt" "$WORK/tradeoff.png"
REPORT=rivals evaluate likelihood -- "${MEASURE[@]}" \
    --search={beam:10,greedy+block:4,top-k:3,top-k:50,nucleus:0.3,nucleus:0.9}
