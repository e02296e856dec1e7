# What the recipes for Gu et al.'s corpora share. Source it after setting CORPUS and OTHER, the
# language besides English. The arguments are the recipe's: DIR [DIRECTION].
# A batch is that of one GPU; give --update-freq and --fp16 in TRAIN_FLAGS.
TEXT=${1:?usage: $0 DIR [en-$OTHER|$OTHER-en]} DIRECTION=${2:-en-$OTHER}
if [[ "$DIRECTION" != "en-$OTHER" && "$DIRECTION" != "$OTHER-en" ]]; then
    echo "the direction must be en-$OTHER or $OTHER-en, not $DIRECTION" >&2
    exit 1
fi
NAME=$CORPUS-$DIRECTION${PAPER:+-paper} SOURCE=${DIRECTION%-*} TARGET=${DIRECTION#*-} TEACHER=
source "$(dirname "$0")/common.sh"
source "$ROOT/scripts/translation_pipeline.sh"

# gather SPLIT COMMAND...: unless the split is there, write each side from `COMMAND... LANGUAGE`.
gather() {
    local lang file
    for lang in en "$OTHER"; do
        file="$TEXT/$1.$lang"
        if [[ ! -e "$file" && ! -e "$file.gz" ]]; then
            mkdir -p "$TEXT"
            "${@:2}" "$lang" >"$file.partial"
            mv "$file.partial" "$file"
        fi
    done
}

# unpack URL MEMBER: print one file of an archive, which is kept in $TEXT.
unpack() {
    local archive="$TEXT/${1##*/}"
    download "$1" "$archive"
    if [[ "$archive" == *.zip ]]; then unzip -p "$archive" "$2"; else tar -xzOf "$archive" "$2"; fi
}

# news SET LANGUAGE: one side of a WMT test set.
news() {
    sacrebleu --test-set "$1" --language-pair "en-$OTHER" --echo "$([[ $2 == en ]] && echo src || echo ref)"
}

# wmt WORDS UPDATES: Transformer base, with shared embeddings and no label smoothing.
wmt() {
    local batches=(--dropout 0.1 --max-tokens 4096 --skip-invalid-size-inputs-valid-test)
    PREPARE=(--vocab-size "$1")
    SCHEDULE=($(adam 5e-4 4000 "$2"))
    TUNING=($(adam 5e-5 100 $(($2 / 20))))
    TEACHER_FLAGS=(--share-all-embeddings "${batches[@]}" "${SCHEDULE[@]}")
    STUDENT=(--arch nat_fertility "${batches[@]}")
}
