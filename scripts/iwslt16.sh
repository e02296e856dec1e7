#!/usr/bin/env bash
# IWSLT16 English-German, validated on tst2012 and tested on tst2013. It needs a GPU.
#   scripts/iwslt16.sh DIR [en-de|de-en]
# DIR holds {train,valid,test}.{en,de}[.gz|.bz2|.xz], or else 2016-01.tgz from
# https://wit3.fbk.eu/2016-01. That archive has no lasting address, so it is not downloaded.
TEXT=${1:?usage: $0 DIR [en-de|de-en]} CORPUS=iwslt16 SAMPLES=(10 100)
source "$(dirname "$0")/lib/direction.sh" en de "${2:-}"
source "$(dirname "$0")/lib/recipe.sh" "$CORPUS-$DIRECTION"

member() {
    local archive="$TEXT/2016-01.tgz"
    if [[ ! -e "$archive" ]]; then
        stop "get the archive from https://wit3.fbk.eu/2016-01, and save it as $archive;
or put {train,valid,test}.{en,de} in $TEXT, with one sentence a line"
    fi
    extract "$archive" 2016-01/texts/de/en/de-en.tgz | tar -xzOf - "de-en/$1" ||
        stop "cannot take de-en/$1 out of $archive"
}
talks() { member "train.tags.de-en.$1" | grep --text -v '^\s*<'; }
segments() { member "IWSLT16.TED.$1.de-en.$2.xml" | sed -n 's|^\s*<seg id="[0-9]*">\(.*\)</seg>\s*$|\1|p'; }
get_text() {
    for lang in en de; do
        gather "train.$lang" talks "$lang"
        gather "valid.$lang" segments tst2012 "$lang"
        gather "test.$lang" segments tst2013 "$lang"
    done
}

VOCABULARY=(--vocab-size 20000 --separate-dictionaries)
TEACHER_SHAPE=(
    --encoder-layers 5 --encoder-embed-dim 278 --encoder-ffn-embed-dim 507 --encoder-attention-heads 2
    --decoder-layers 5 --decoder-embed-dim 278 --decoder-ffn-embed-dim 507 --decoder-attention-heads 2
    --share-decoder-input-output-embed
)
ARCH=nat_fertility_iwslt DROPOUT=0.079
SCHEDULE=(--lr 2.196e-3 --warmup-updates 746 --max-update 100000)
TEACHER_TOKENS=2048 TUNING_TOKENS=1600 TUNING_UPDATES=5000
source "$ROOT/scripts/lib/paper_translation.sh"
