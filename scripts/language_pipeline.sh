# Steps that the language-model recipes share. Source it after common.sh.

# Both losses in each update, and a pairwise penalty on each choice that would repeat a trigram.
CURE=(
    --criterion unlikelihood_seq --ul-alpha 0 --ul-seq-rate 1 --ul-joint
    --ul-candidates completion --ul-ngram 3 --ul-detour-prob 0.3 --ul-pairwise
)

download_wikitext2() {
    local origin=https://raw.githubusercontent.com/pytorch/examples/main/word_language_model/data/wikitext-2
    for split in train valid test; do
        [[ -e "$TEXT/$split.txt.gz" ]] || download "$origin/$split.txt" "$TEXT/$split.txt"
    done
}

# preprocess_words TRAIN VALID TEST: a stock word-level data-bin from these files, or their .gz twins.
preprocess_words() {
    local copies=() file
    for file in "$@"; do
        copies+=("$WORK/text${#copies[@]}")
        plain "$file" | sed -n "${SMOKE:+1,100}p" >"${copies[-1]}"
    done
    rm -f "$DATA/dict.txt" # A stopped run leaves one, which fairseq would refuse to replace.
    fairseq-preprocess --only-source --destdir "$DATA" \
        --trainpref "${copies[0]}" --validpref "${copies[1]}" --testpref "${copies[2]}"
    rm "${copies[@]}"
}

# evaluate RUN... -- FLAG...: the table for the last checkpoints of these runs.
# It is saved in $WORK, as $REPORT.txt and $REPORT.html.
# SPLIT=valid scores the validation split in place of the test split.
evaluate() {
    read_runs "$@"
    fairseq-ext evaluate-lm "$DATA" --split "${SPLIT:-test}" --show 2 --html "$WORK/${REPORT:-results}.html" \
        "${EVALUATION[@]}" ${SMOKE:+--prefixes 2 --blocks 2} | tee "$WORK/${REPORT:-results}.txt"
}
