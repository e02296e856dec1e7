#!/usr/bin/env bash
# IWSLT16 English-German, validated on tst2012 and tested on tst2013. It needs a GPU.
#   scripts/iwslt16.sh DIR [en-de|de-en]
# DIR holds {train,valid,test}.{en,de}[.gz|.bz2|.xz], or else 2016-01.tgz from
# https://wit3.fbk.eu/2016-01. That archive has no lasting address, so it is not downloaded.
TEXT=${1:?usage: $0 DIR [en-de|de-en]} SAMPLES=(10 100)
source "$(dirname "$0")/lib/direction.sh" en de "${2:-}"
source "$(dirname "$0")/lib/recipe.sh" "iwslt16-$DIRECTION"
source "$ROOT/scripts/lib/papers.sh"

member() {
    local archive="$TEXT/2016-01.tgz"
    if [[ ! -e "$archive" ]]; then
        stop "get the archive from https://wit3.fbk.eu/2016-01, and save it as $archive;
or put {train,valid,test}.{en,de} in $TEXT, with one sentence a line"
    fi
    extract "$archive" 2016-01/texts/de/en/de-en.tgz | tar -xzOf - "de-en/$1" ||
        stop "cannot take de-en/$1 out of $archive"
}
talks() { member "train.tags.de-en.$1" | grep --text -v '^\s*<'; }
segments() { member "IWSLT16.TED.$1.de-en.$2.xml" | sed -n 's|^\s*<seg id="[0-9]*">\(.*\)</seg>\s*$|\1|p'; }
for lang in en de; do
    gather "train.$lang" talks "$lang"
    gather "valid.$lang" segments tst2012 "$lang"
    gather "test.$lang" segments tst2013 "$lang"
done
smoke_pairs en de

# What we add to the paper's method. PAPER=1 leaves it out.
DISTILL=(--beam 4)
ADDITIONS=(--teacher-init all --nat-rich-inputs --nat-glancing 0.5 --nat-spare-copies 0.5 --nat-blank)
if [[ -n "${PAPER:-}" ]]; then DISTILL=() ADDITIONS=(--nat-random-positional-start); fi

prepare() {
    stage prepare fairseq-ext prepare -s "$SOURCE" -t "$TARGET" --out "$DATA" --vocab-size 20000 --separate-dictionaries \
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
    --encoder-layers 5 --encoder-embed-dim 278 --encoder-ffn-embed-dim 507 --encoder-attention-heads 2 \
    --decoder-layers 5 --decoder-embed-dim 278 --decoder-ffn-embed-dim 507 --decoder-attention-heads 2 \
    --share-decoder-input-output-embed \
    --dropout 0.079 --attention-dropout 0.079 --max-tokens 2048 --skip-invalid-size-inputs-valid-test \
    --optimizer adam --adam-betas '(0.9,0.98)' --adam-eps 1e-9 \
    --lr-scheduler inverse_sqrt --lr 2.196e-3 --warmup-updates 746 --max-update 100000 \
    --save-interval-updates 2000 "${BEST[@]}" --eval-bleu-args '{"beam":1,"max_len_a":2,"max_len_b":10}'
TEACHER="$WORK/teacher/checkpoint_best.pt"

# The paper's student shares the teacher, but has distilled targets and folders of its own.
if [[ -n "${PAPER:-}" ]]; then
    enter "iwslt16-$DIRECTION-paper"
    prepare
fi

stage distill fairseq-ext distill "$DATA" --teacher "$TEACHER" "${DISTILL[@]}"
stage align fairseq-ext align "$DATA"

stage student fairseq-train "$DATA" --user-dir "$PLUGIN" --save-dir "$WORK/student" \
    --task translation_distill --criterion nat_fertility_loss --teacher "$TEACHER" --fast-cpu \
    --arch nat_fertility_iwslt "${ADDITIONS[@]}" \
    --dropout 0.079 --attention-dropout 0.079 --max-tokens 2048 --skip-invalid-size-inputs-valid-test \
    --optimizer adam --adam-betas '(0.9,0.98)' --adam-eps 1e-9 \
    --lr-scheduler inverse_sqrt --lr 2.196e-3 --warmup-updates 746 --max-update 100000 \
    --save-interval-updates 2000 "${BEST[@]}"
STUDENTS=("$WORK/student/checkpoint_best.pt")

if [[ -n "${PAPER:-}" ]]; then # Fine-tuning has not helped a student with spare copies.
    stage tuned fairseq-train "$DATA" --user-dir "$PLUGIN" --save-dir "$WORK/tuned" \
        --task translation_distill --criterion nat_finetune --teacher "$TEACHER" --fast-cpu \
        --arch nat_fertility_iwslt "${ADDITIONS[@]}" --finetune-from-model "$WORK/student/checkpoint_best.pt" \
        --dropout 0.079 --attention-dropout 0.079 --max-tokens 1600 --skip-invalid-size-inputs-valid-test \
        --optimizer adam --adam-betas '(0.9,0.98)' --adam-eps 1e-9 \
        --lr-scheduler fixed --lr 2e-5 --max-update 5000 \
        --save-interval-updates 500 "${BEST[@]}"
    STUDENTS+=("$WORK/tuned/checkpoint_best.pt")
fi

export_and_score "iwslt16-$DIRECTION" "${STUDENTS[@]}"
