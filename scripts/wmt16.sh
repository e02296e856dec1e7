#!/usr/bin/env bash
# WMT16 English-Romanian, validated on newsdev2016 and tested on newstest2016. It needs GPUs.
#   scripts/wmt16.sh DIR [en-ro|ro-en]
# DIR holds {train,valid,test}.{en,ro}[.gz]; what is missing is downloaded into it.
CORPUS=wmt16 OTHER=ro
source "$(dirname "$0")/paper_settings.sh"

training_text() {
    unpack https://data.statmt.org/wmt16/translation-task/training-parallel-ep-v8.tgz \
        "training-parallel-ep-v8/europarl-v8.ro-en.$1"
    unpack https://object.pouta.csc.fi/OPUS-SETIMES/v2/moses/en-ro.txt.zip "SETIMES.en-ro.$1"
}
gather train training_text
gather valid news wmt16/dev
gather test news wmt16

wmt 40000 100000
pipeline
