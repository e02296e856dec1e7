#!/usr/bin/env bash
# WMT14 English-German, validated on newstest2013 and tested on newstest2014. It needs a GPU.
#   scripts/wmt14.sh DIR [en-de|de-en]
# DIR holds {train,valid,test}.{en,de}[.gz|.bz2|.xz]; what is missing is downloaded into it.
TEXT=${1:?usage: $0 DIR [en-de|de-en]} SAMPLES=(10 100)
source "$(dirname "$0")/lib/direction.sh" en de "${2:-}"
source "$(dirname "$0")/lib/recipe.sh" "wmt14-$DIRECTION"
source "$ROOT/scripts/lib/papers.sh"

training_text() {
    unpack https://statmt.org/wmt13/training-parallel-europarl-v7.tgz "training/europarl-v7.de-en.$1"
    unpack https://statmt.org/wmt13/training-parallel-commoncrawl.tgz "commoncrawl.de-en.$1"
    unpack https://statmt.org/wmt14/training-parallel-nc-v9.tgz "training/news-commentary-v9.de-en.$1"
}
for side in en:src de:ref; do
    gather "train.${side%:*}" training_text "${side%:*}"
    gather "valid.${side%:*}" sacrebleu --test-set wmt13 --language-pair en-de --echo "${side#*:}"
    gather "test.${side%:*}" sacrebleu --test-set wmt14/full --language-pair en-de --echo "${side#*:}"
done
smoke_pairs en de

# What we add to the paper's method. PAPER=1 leaves it out.
DISTILL=(--beam 4)
ADDITIONS=(--teacher-init all --nat-rich-inputs --nat-glancing 0.5 --nat-spare-copies 0.5 --nat-blank)
if [[ -n "${PAPER:-}" ]]; then DISTILL=() ADDITIONS=(--nat-random-positional-start); fi

prepare() {
    stage prepare fairseq-ext prepare -s "$SOURCE" -t "$TARGET" --out "$DATA" --vocab-size 32000 \
        --train "$TEXT/train" --valid "$TEXT/valid" --test "$TEXT/test"
}
prepare

# Each training keeps the checkpoint with the best validation BLEU.
BEST=(
    --eval-bleu --eval-bleu-remove-bpe sentencepiece
    --best-checkpoint-metric bleu --maximize-best-checkpoint-metric --keep-interval-updates 1
)

# With alpha 0 this criterion is cross-entropy, in less time and memory.
# The settings are those of the authors' code, for one GPU. The peak rate is 1 / sqrt(width * warm-up).
stage teacher fairseq-train "$DATA" --user-dir "$PLUGIN" --save-dir "$WORK/teacher" \
    --task translation --arch transformer --criterion unlikelihood_token --ul-alpha 0 --fast-cpu \
    --share-all-embeddings \
    --dropout 0.1 --attention-dropout 0.1 --max-tokens 3072 --skip-invalid-size-inputs-valid-test \
    --optimizer adam --adam-betas '(0.9,0.98)' --adam-eps 1e-9 \
    --lr-scheduler inverse_sqrt --lr 3.494e-4 --warmup-updates 16000 --max-update 1000000 \
    --save-interval-updates 2000 "${BEST[@]}" --eval-bleu-args '{"beam":1,"max_len_a":2,"max_len_b":10}'
TEACHER="$WORK/teacher/checkpoint_best.pt"

# The paper's student shares the teacher, but has distilled targets and folders of its own.
if [[ -n "${PAPER:-}" ]]; then
    enter "wmt14-$DIRECTION-paper"
    prepare
fi

stage distill fairseq-ext distill "$DATA" --teacher "$TEACHER" "${DISTILL[@]}"
stage align fairseq-ext align "$DATA"

stage student fairseq-train "$DATA" --user-dir "$PLUGIN" --save-dir "$WORK/student" \
    --task translation_distill --criterion nat_fertility_loss --teacher "$TEACHER" --fast-cpu \
    --arch nat_fertility "${ADDITIONS[@]}" \
    --dropout 0.1 --attention-dropout 0.1 --max-tokens 2048 --skip-invalid-size-inputs-valid-test \
    --optimizer adam --adam-betas '(0.9,0.98)' --adam-eps 1e-9 \
    --lr-scheduler inverse_sqrt --lr 3.494e-4 --warmup-updates 16000 --max-update 1000000 \
    --save-interval-updates 2000 "${BEST[@]}"
STUDENTS=("$WORK/student/checkpoint_best.pt")

if [[ -n "${PAPER:-}" ]]; then # Fine-tuning has not helped a student with spare copies.
    stage tuned fairseq-train "$DATA" --user-dir "$PLUGIN" --save-dir "$WORK/tuned" \
        --task translation_distill --criterion nat_finetune --teacher "$TEACHER" --fast-cpu \
        --arch nat_fertility "${ADDITIONS[@]}" --finetune-from-model "$WORK/student/checkpoint_best.pt" \
        --dropout 0.1 --attention-dropout 0.1 --max-tokens 1024 --skip-invalid-size-inputs-valid-test \
        --optimizer adam --adam-betas '(0.9,0.98)' --adam-eps 1e-9 \
        --lr-scheduler fixed --lr 2e-5 --max-update 15000 \
        --save-interval-updates 500 "${BEST[@]}"
    STUDENTS+=("$WORK/tuned/checkpoint_best.pt")
fi

export_and_score "wmt14-$DIRECTION" "${STUDENTS[@]}"
