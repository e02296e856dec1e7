#!/usr/bin/env bash
# Multi30k, English to German: from raw text to a BLEU table.
#   scripts/multi30k.sh DIR [TEACHER]
# DIR holds {train,valid,test}.{en,de}[.gz]; what is missing is downloaded into it.
# TEACHER is a checkpoint, or a folder with teacher.pt. Beside it lie dict.txt and sentencepiece.model.
NAME=multi30k${PAPER:+-paper} TEXT=${1:?usage: $0 DIR [TEACHER]} TEACHER=${2:-}
source "$(dirname "$0")/multi30k_settings.sh"
pipeline
