#!/usr/bin/env bash
# IWSLT16 English-German, validated on tst2012 and tested on tst2013. It needs a GPU.
#   scripts/iwslt16.sh DIR [en-de|de-en]
# DIR holds {train,valid,test}.{en,de}[.gz], or else 2016-01.tgz from https://wit3.fbk.eu/2016-01,
# which is downloaded if it is missing.
CORPUS=iwslt16 OTHER=de
source "$(dirname "$0")/paper_settings.sh"

member() {
    download 'https://drive.usercontent.google.com/download?id=1l5y6Giag9aRPwGtuZHswh3w5v3qEz8D8&confirm=t' \
        "$TEXT/2016-01.tgz"
    tar -xzOf "$TEXT/2016-01.tgz" 2016-01/texts/de/en/de-en.tgz | tar -xzOf - "de-en/$1"
}
talks() { member "train.tags.de-en.$1" | grep -v '^\s*<'; }
segments() { member "IWSLT16.TED.$1.de-en.$2.xml" | sed -n 's|^\s*<seg id="[0-9]*">\(.*\)</seg>\s*$|\1|p'; }
gather train talks
gather valid segments tst2012
gather test segments tst2013

BATCHES=(--dropout 0.1 --max-tokens 2048 --skip-invalid-size-inputs-valid-test)
PREPARE=(--vocab-size 20000 --separate-dictionaries)
SCHEDULE=($(adam 1e-3 746 100000))
TUNING=($(adam 1e-4 100 5000))
TEACHER_FLAGS=(
    --{encoder,decoder}-{layers=5,embed-dim=278,ffn-embed-dim=507,attention-heads=2}
    "${BATCHES[@]}" "${SCHEDULE[@]}"
)
STUDENT=(--arch nat_fertility_iwslt "${BATCHES[@]}")
pipeline
