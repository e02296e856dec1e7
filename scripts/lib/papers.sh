# The end of the papers' recipes: our table, and below it the paper's own figures.

# export_and_score RUN STUDENT...: export the student that validates best, and score them all.
export_and_score() {
    local students=("${@:2}") best
    if is_chosen model; then
        best=$(python "$ROOT/scripts/best_student.py" "${students[@]}")
        stage model fairseq-ext export "$DATA" --out "$WORK/model" --path "$best" --teacher "$TEACHER"
    fi
    report table results.txt nat_table "$1" "${students[@]/#/--path=}"
}

# nat_table RUN FLAG...: print our table for the students in these flags, and the paper's.
nat_table() {
    announce table fairseq-ext evaluate-mt "$DATA" --split "${SPLIT:-test}" --bootstrap --tokenized-bleu --show 3 \
        --teacher "$TEACHER" --npd-samples "${SAMPLES[@]}" --greedy --singles 200 ${SMOKE:+--singles 1} "${@:2}"
    nat_figures "$1"
}

# Table 1 of Gu et al. (2018), arXiv:1711.02281, for a corpus and direction such as wmt14-en-de.
nat_figures() {
    local -A bleu=(
        [wmt14-en-de]="23.45 22.71 17.35 17.69 18.66 19.17"
        [wmt14-de-en]="27.02 26.39 20.62 21.47 22.41 23.20"
        [wmt16-en-ro]="31.91 31.35 26.22 27.29 29.02 29.79"
        [wmt16-ro-en]="31.76 31.03 27.83 29.06 30.76 31.44"
        [iwslt16-en-de]="29.70 28.89 25.20 26.52 27.44 28.16"
    )
    local rows=("teacher, beam 4" "teacher, greedy" "student, one pass" "tuned, one pass" "tuned, NPD 10" "tuned, NPD 100")
    local speeds=(1.0 1.5 15.6 15.6 7.7 2.4) scores row
    if [[ -z "${bleu[$1]:-}" ]]; then
        printf '\nGu et al. give no figures for %s.\n' "$1"
        return
    fi
    read -ra scores <<<"${bleu[$1]}"
    printf '\n%-30s %9s  %s\n' "Gu et al. (2018), Table 1" tokenised "speed-up, one sentence (IWSLT16, Tesla P100)"
    for row in "${!rows[@]}"; do printf '%-30s %9s  %s\n' "${rows[row]}" "${scores[row]}" "${speeds[row]}"; done
}

# Welleck et al. (2019), from the README of their code, facebookresearch/unlikelihood_training.
unlikelihood_figures() {
    cat <<'END'

Welleck et al. (2019), WikiText-103, test split       greedy                beam 10
              ppl    acc    rep   wrep   uniq    seq-rep-4  uniq-seq    seq-rep-4  uniq-seq
likelihood  25.64  0.395  0.627  0.352  11849        0.442     10845        0.523      9530
token       26.91  0.390  0.577  0.311  12728        0.283     13195        0.336     11753
sequence    25.42  0.399  0.609  0.335  12779        0.137     13144        0.019     18352
both        26.72  0.395  0.559  0.293  13759        0.058     15428        0.013     19151
The paper's rep and wrep are for a window of 128 tokens.
END
}
