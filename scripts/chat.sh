#!/usr/bin/env bash
# Cure a Hugging Face chat model of looping with `fairseq-ext cure`, on a folder of prompts.
#   scripts/chat.sh MODEL DIR
# DIR holds train.jsonl[.gz], and may hold test.jsonl and valid.jsonl. If it has no prompts, those of
# Self-Instruct are downloaded into it. If it lacks the split to score, a fifth of the prompts is held out.
# SENTENCES names a file of sentences for the copying tests. It needs the hf and report extras.
MODEL=${1:?usage: $0 MODEL DIR} TEXT=${2:?usage: $0 MODEL DIR}
source "$(dirname "$0")/lib/recipe.sh" chat
plan cure

if [[ ! -e "$(find_text "$TEXT/train.jsonl")" ]]; then download_instructions; fi
TEST=$(find_text "$TEXT/${SPLIT:-test}.jsonl")
if [[ ! -e "$TEST" ]]; then TEST=; fi

fairseq-ext cure "$MODEL" "$TEXT/train.jsonl" --out "$WORK" ${TEST:+--test "$TEST"} \
    ${SENTENCES:+--sentences "$SENTENCES"} ${UPDATES:+--max-update "$UPDATES"} \
    --train-flags="${TRAIN_FLAGS:-}" ${SMOKE:+--max-update 2 --continuation-length 24} $(flags_of cure)
