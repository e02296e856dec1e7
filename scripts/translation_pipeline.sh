# From raw parallel text to a BLEU table. A recipe sources common.sh, sets these, then sources this:
#   TEXT, SOURCE, TARGET   the text is $TEXT/{train,valid,test}.{$SOURCE,$TARGET}[.gz]
#   PREPARE                flags for fairseq-ext prepare
#   TEACHER                a ready teacher, or empty to train one with TEACHER_FLAGS
#   STUDENT_FLAGS          the student's architecture and training
# SPLIT=valid scores the validation split in place of the test split.

stage prepare fairseq-ext prepare -s "$SOURCE" -t "$TARGET" --out "$DATA" \
    --train "$TEXT/train" --valid "$TEXT/valid" --test "$TEXT/test" "${PREPARE[@]}"

if [[ -z "$TEACHER" ]]; then
    # With alpha 0 this criterion is label-smoothed cross-entropy, in less time and memory.
    train teacher --task translation --arch transformer --share-all-embeddings \
        --criterion unlikelihood_token --ul-alpha 0 --fast-cpu "${TEACHER_FLAGS[@]}"
    TEACHER="$WORK/teacher/checkpoint_best.pt"
fi

stage distill fairseq-ext distill "$DATA" --teacher "$TEACHER"
stage align fairseq-ext align "$DATA"
train student --task translation_distill --criterion nat_fertility_loss --teacher "$TEACHER" --fast-cpu \
    --eval-bleu --best-checkpoint-metric bleu --maximize-best-checkpoint-metric "${STUDENT_FLAGS[@]}"

fairseq-ext evaluate-mt "$DATA" --split "${SPLIT:-test}" --teacher "$TEACHER" \
    --path "$WORK/student/checkpoint_best.pt" --npd-samples 10 --show 3 | tee "$WORK/results.txt"
