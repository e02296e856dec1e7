# Steps that the language-model recipes share. Source it after common.sh.

download_wikitext2() {
    local origin=https://raw.githubusercontent.com/pytorch/examples/main/word_language_model/data/wikitext-2
    for split in train valid test; do
        [[ -e "$TEXT/$split.txt.gz" ]] || download "$origin/$split.txt" "$TEXT/$split.txt"
    done
}

# preprocess_words TRAIN VALID TEST: a stock word-level data-bin from these files, or their .gz twins.
preprocess_words() {
    local plain=() file
    for file in "$@"; do
        [[ -e "$file" ]] || file="$file.gz"
        plain+=("$WORK/text${#plain[@]}")
        gzip --decompress --force --stdout "$file" >"${plain[-1]}"
    done
    rm -f "$DATA/dict.txt" # A stopped run leaves one, which fairseq would refuse to replace.
    fairseq-preprocess --only-source --destdir "$DATA" \
        --trainpref "${plain[0]}" --validpref "${plain[1]}" --testpref "${plain[2]}"
    rm "${plain[@]}"
}

# evaluate RUN... -- FLAG...: the table for the last checkpoints of these runs.
# SPLIT=valid scores the validation split in place of the test split.
evaluate() {
    local paths=()
    while [[ "$1" != -- ]]; do
        paths+=(--path "$WORK/$1/checkpoint_last.pt")
        shift
    done
    fairseq-ext evaluate-lm "$DATA" --split "${SPLIT:-test}" "${paths[@]}" --show 2 \
        --html "$WORK/report.html" "${@:2}" ${SMOKE:+--prefixes 2 --blocks 2} | tee "$WORK/results.txt"
}
