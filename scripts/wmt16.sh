#!/usr/bin/env bash
# WMT16 English-Romanian, validated on newsdev2016 and tested on newstest2016. It needs a GPU.
#   scripts/wmt16.sh DIR [en-ro|ro-en]
# DIR holds {train,valid,test}.{en,ro}[.gz|.bz2|.xz]; what is missing is downloaded into it.
TEXT=${1:?usage: $0 DIR [en-ro|ro-en]} CORPUS=wmt16 SAMPLES=(10 100)
source "$(dirname "$0")/lib/direction.sh" en ro "${2:-}"
source "$(dirname "$0")/lib/recipe.sh" "$CORPUS-$DIRECTION"

training_text() {
    unpack https://data.statmt.org/wmt16/translation-task/training-parallel-ep-v8.tgz \
        "training-parallel-ep-v8/europarl-v8.ro-en.$1"
    unpack https://object.pouta.csc.fi/OPUS-SETIMES/v2/moses/en-ro.txt.zip "SETIMES.en-ro.$1"
}
get_text() {
    for side in en:src ro:ref; do
        gather "train.${side%:*}" training_text "${side%:*}"
        gather "valid.${side%:*}" sacrebleu --test-set wmt16/dev --language-pair en-ro --echo "${side#*:}"
        gather "test.${side%:*}" sacrebleu --test-set wmt16 --language-pair en-ro --echo "${side#*:}"
    done
}

VOCABULARY=(--vocab-size 40000)
TEACHER_SHAPE=(--share-all-embeddings)
ARCH=nat_fertility DROPOUT=0.1
SCHEDULE=(--lr 3.494e-4 --warmup-updates 16000 --max-update 200000)
TEACHER_TOKENS=2048 TUNING_TOKENS=1024 TUNING_UPDATES=5000
source "$ROOT/scripts/lib/paper_translation.sh"
