#!/usr/bin/env bash
# WMT14 English-German, validated on newstest2013 and tested on newstest2014. It needs GPUs.
#   scripts/wmt14.sh DIR [en-de|de-en]
# DIR holds {train,valid,test}.{en,de}[.gz]; what is missing is downloaded into it.
CORPUS=wmt14 OTHER=de
source "$(dirname "$0")/paper_settings.sh"

training_text() {
    unpack https://statmt.org/wmt13/training-parallel-europarl-v7.tgz "training/europarl-v7.de-en.$1"
    unpack https://statmt.org/wmt13/training-parallel-commoncrawl.tgz "commoncrawl.de-en.$1"
    unpack https://statmt.org/wmt14/training-parallel-nc-v9.tgz "training/news-commentary-v9.de-en.$1"
}
gather train training_text
gather valid news wmt13
gather test news wmt14/full

wmt 40000 300000
pipeline
