# The translation recipe of Gu et al. (2018), from the text to the table. Source it after a corpus's settings.
# Those are the authors' own. Their peak rate is 1 / sqrt(width * warm-up). Their update is one batch on one GPU,
# so several cards share its rows. The corpus's function get_text puts the text into $TEXT.
source "$ROOT/scripts/lib/papers.sh"

PLAN=(prepare teacher:prepare distill:teacher align:distill student:align)
if [[ -n "${PAPER:-}" ]]; then # All marks but the teacher's are then in the folders of the paper's student.
    ELSEWHERE=("teacher=$WORK")
    enter "$CORPUS-$DIRECTION-paper"
    plan "${PLAN[@]}" tuned:student {model,table}:tuned
    enter "$CORPUS-$DIRECTION"
else
    plan "${PLAN[@]}" {model,table}:student
fi
get_text
smoke_pairs "${LANGUAGES[@]}"

# What we add to the paper's method. PAPER=1 leaves it out.
DISTILL=(--beam 4)
ADDITIONS=(--teacher-init all --nat-rich-inputs --nat-glancing 0.5 --nat-spare-copies 0.5)
if [[ -n "${PAPER:-}" ]]; then DISTILL=() ADDITIONS=(--nat-random-positional-start); fi

# The papers take these corpora as they were published, with their noise.
prepare() {
    stage prepare fairseq-ext prepare -s "$SOURCE" -t "$TARGET" --out "$DATA" "${VOCABULARY[@]}" \
        --train "$TEXT/train" --valid "$TEXT/valid" --test "$TEXT/test" --trust-order
}
prepare

# Each training keeps the checkpoint with the best validation BLEU.
BEST=(
    --eval-bleu --eval-bleu-remove-bpe sentencepiece
    --best-checkpoint-metric bleu --maximize-best-checkpoint-metric --keep-interval-updates 1
)

# With alpha 0 this criterion is cross-entropy, in less time and memory.
stage teacher fairseq-train "$DATA" --user-dir "$PLUGIN" --save-dir "$WORK/teacher" \
    --task translation --arch transformer --criterion unlikelihood_token --ul-alpha 0 --fast-cpu \
    "${TEACHER_SHAPE[@]}" \
    --dropout "$DROPOUT" --attention-dropout "$DROPOUT" --max-tokens "$TEACHER_TOKENS" --skip-invalid-size-inputs-valid-test \
    --optimizer adam --adam-betas '(0.9,0.98)' --adam-eps 1e-9 \
    --lr-scheduler inverse_sqrt "${SCHEDULE[@]}" \
    --save-interval-updates 2000 "${BEST[@]}" --eval-bleu-args '{"beam":1,"max_len_a":2,"max_len_b":10}'
TEACHER="$WORK/teacher/checkpoint_best.pt"

# The paper's student shares the teacher, but has distilled targets and folders of its own.
if [[ -n "${PAPER:-}" ]]; then
    enter "$CORPUS-$DIRECTION-paper"
    prepare
fi

distill_stage distill "$DATA" --teacher "$TEACHER" "${DISTILL[@]}"
stage align fairseq-ext align "$DATA"

stage student fairseq-train "$DATA" --user-dir "$PLUGIN" --save-dir "$WORK/student" \
    --task translation_distill --criterion nat_fertility_loss --teacher "$TEACHER" --fast-cpu \
    --arch "$ARCH" "${ADDITIONS[@]}" \
    --dropout "$DROPOUT" --attention-dropout "$DROPOUT" --max-tokens 2048 --skip-invalid-size-inputs-valid-test \
    --optimizer adam --adam-betas '(0.9,0.98)' --adam-eps 1e-9 \
    --lr-scheduler inverse_sqrt "${SCHEDULE[@]}" \
    --save-interval-updates 2000 "${BEST[@]}"
STUDENTS=("$WORK/student/checkpoint_best.pt")

if [[ -n "${PAPER:-}" ]]; then # Fine-tuning has not helped a student with spare copies.
    stage tuned fairseq-train "$DATA" --user-dir "$PLUGIN" --save-dir "$WORK/tuned" \
        --task translation_distill --criterion nat_finetune --teacher "$TEACHER" --fast-cpu \
        --arch "$ARCH" "${ADDITIONS[@]}" --finetune-from-model "$WORK/student/checkpoint_best.pt" \
        --dropout "$DROPOUT" --attention-dropout "$DROPOUT" --max-tokens "$TUNING_TOKENS" --skip-invalid-size-inputs-valid-test \
        --optimizer adam --adam-betas '(0.9,0.98)' --adam-eps 1e-9 \
        --lr-scheduler fixed --lr 2e-5 --max-update "$TUNING_UPDATES" \
        --save-interval-updates 500 "${BEST[@]}"
    STUDENTS+=("$WORK/tuned/checkpoint_best.pt")
fi

export_and_score "$CORPUS-$DIRECTION" "${STUDENTS[@]}"
