# What the Multi30k recipes share. Source it after setting NAME, TEXT and TEACHER.
SOURCE=en TARGET=de
source "$(dirname "$0")/common.sh"
source "$ROOT/scripts/translation_pipeline.sh"

ORIGIN=https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d/data/task1/raw
for lang in en de; do
    download "$ORIGIN/train.$lang.gz" "$TEXT/train.$lang.gz"
    download "$ORIGIN/val.$lang.gz" "$TEXT/valid.$lang.gz"
    download "$ORIGIN/test_2016_flickr.$lang.gz" "$TEXT/test.$lang.gz"
done

PREPARE=(--vocab-size 8000)
if [[ -d "$TEACHER" ]]; then TEACHER="$TEACHER/teacher.pt"; fi
if [[ -n "$TEACHER" ]]; then
    BESIDE=$(dirname "$TEACHER")
    PREPARE=(--sentencepiece "$BESIDE/sentencepiece.model" --dict "$BESIDE/dict.txt")
fi

SIZE=(
    --{encoder,decoder}-{layers=3,embed-dim=256,ffn-embed-dim=1024,attention-heads=4,normalize-before}
    --share-all-embeddings
)
TEACHER_FLAGS=("${SIZE[@]}" --dropout 0.25 --label-smoothing 0.1 --max-tokens 2048 $(adam 2e-3 500 5400))
BATCHES=(--dropout 0.1 --label-smoothing 0.1 --max-tokens 1536)
STUDENT=(--arch nat_fertility_small "${BATCHES[@]}")
SCHEDULE=($(adam 1.5e-3 100 "${UPDATES:-1800}"))
if [[ -z "${PAPER:-}" ]]; then
    RESTART=(--seed 2 $(adam 7e-4 30 $((${UPDATES:-1800} * 7 / 18))))
    DECODING+=(--nat-extra-copies 0.2)
fi
