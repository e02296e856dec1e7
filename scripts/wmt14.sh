#!/usr/bin/env bash
# WMT14 English-German, validated on newstest2013 and tested on newstest2014. It needs a GPU.
#   scripts/wmt14.sh DIR [en-de|de-en]
# DIR holds {train,valid,test}.{en,de}[.gz|.bz2|.xz]; what is missing is downloaded into it.
TEXT=${1:?usage: $0 DIR [en-de|de-en]} CORPUS=wmt14 SAMPLES=(10 100)
source "$(dirname "$0")/lib/direction.sh" en de "${2:-}"
source "$(dirname "$0")/lib/recipe.sh" "$CORPUS-$DIRECTION"

training_text() {
    unpack https://statmt.org/wmt13/training-parallel-europarl-v7.tgz "training/europarl-v7.de-en.$1"
    unpack https://statmt.org/wmt13/training-parallel-commoncrawl.tgz "commoncrawl.de-en.$1"
    unpack https://statmt.org/wmt14/training-parallel-nc-v9.tgz "training/news-commentary-v9.de-en.$1"
}
get_text() {
    for side in en:src de:ref; do
        gather "train.${side%:*}" training_text "${side%:*}"
        gather "valid.${side%:*}" sacrebleu --test-set wmt13 --language-pair en-de --echo "${side#*:}"
        gather "test.${side%:*}" sacrebleu --test-set wmt14/full --language-pair en-de --echo "${side#*:}"
    done
}

VOCABULARY=(--vocab-size 32000)
TEACHER_SHAPE=(--share-all-embeddings)
ARCH=nat_fertility DROPOUT=0.1
SCHEDULE=(--lr 3.494e-4 --warmup-updates 16000 --max-update 1000000)
TEACHER_TOKENS=3072 TUNING_TOKENS=1024 TUNING_UPDATES=15000
source "$ROOT/scripts/lib/paper_translation.sh"
