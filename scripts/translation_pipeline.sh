# From raw parallel text to a BLEU table. A recipe sources common.sh and this, then sets:
#   TEXT, SOURCE, TARGET   the text is $TEXT/{train,valid,test}.{$SOURCE,$TARGET}[.gz]
#   PREPARE                flags for fairseq-ext prepare
#   TEACHER                a ready teacher, or empty to train one with TEACHER_FLAGS
#   STUDENT                the student's architecture and batches
#   SCHEDULE, TUNING       the flags of its training, and of its fine-tuning if it has one
#   RESTART                the flags of a second round of training before that, if it has one
# From the environment:
#   PAPER=1       the paper's method alone, without the additions below
#   SPLIT=valid   score the validation split in place of the test split

# multi30k-ablation.sh measures what each addition is worth.
DISTILL=(--beam 4)
ADDITIONS=(--teacher-init all --nat-rich-inputs --nat-glancing 0.5 --nat-spare-copies 0.5)
DECODING=(--fertility-decoding running --nat-remove-repeats)
if [[ -n "${PAPER:-}" ]]; then DISTILL=() ADDITIONS=() DECODING=(); fi
RESTART=() TUNING=() SAMPLES=(10 100)
TINY=()
if [[ -n "${SMOKE:-}" ]]; then
    SAMPLES=(2) TINY=(--{encoder,decoder}-{layers=1,embed-dim=32,ffn-embed-dim=32,attention-heads=2})
fi

prepare() {
    local text=$TEXT file
    if [[ -n "${SMOKE:-}" ]]; then
        text=$WORK
        for file in {train,valid,test}.{"$SOURCE","$TARGET"}; do
            head -n 20 <(plain "$TEXT/$file") >"$text/$file"
        done
    fi
    fairseq-ext prepare -s "$SOURCE" -t "$TARGET" --out "$DATA" \
        --train "$text/train" --valid "$text/valid" --test "$text/test" "${PREPARE[@]}"
}

prepare_and_teach() {
    stage prepare prepare
    if [[ -z "$TEACHER" ]]; then
        # With alpha 0 this criterion is label-smoothed cross-entropy, in less time and memory.
        train teacher --task translation --arch transformer --criterion unlikelihood_token \
            --ul-alpha 0 --fast-cpu "${TEACHER_FLAGS[@]}" "${TINY[@]}"
        TEACHER="$WORK/teacher/checkpoint_best.pt"
    fi
}

# student RUN FLAG...
student() {
    train "$1" --task translation_distill --criterion nat_fertility_loss --teacher "$TEACHER" \
        --fast-cpu "${STUDENT[@]}" "${@:2}" "${TINY[@]}"
}

# evaluate RUN... -- FLAG...: the table for the last checkpoints of these runs.
evaluate() {
    read_runs "$@"
    fairseq-ext evaluate-mt "$DATA" --split "${SPLIT:-test}" --bootstrap "${EVALUATION[@]}"
}

pipeline() {
    prepare_and_teach
    stage distill fairseq-ext distill "$DATA" --teacher "$TEACHER" "${DISTILL[@]}"
    stage align fairseq-ext align "$DATA"
    local runs=(student)
    student student "${ADDITIONS[@]}" "${SCHEDULE[@]}"
    if ((${#RESTART[@]})); then
        student restarted "${ADDITIONS[@]}" "${RESTART[@]}" \
            --finetune-from-model "$WORK/student/checkpoint_last.pt"
        runs=(restarted)
    fi
    if ((${#TUNING[@]})); then
        runs+=(tuned)
        student tuned "${ADDITIONS[@]}" "${TUNING[@]}" --criterion nat_finetune \
            --finetune-from-model "$WORK/${runs[0]}/checkpoint_last.pt"
    fi
    evaluate "${runs[@]}" -- --teacher "$TEACHER" --npd-samples "${SAMPLES[@]}" "${DECODING[@]}" \
        --tokenized-bleu --show 3 | tee "$WORK/results.txt"
}
