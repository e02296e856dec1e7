# Source it with a ready teacher, if any: a checkpoint, or a folder with teacher.pt. It sets TEACHER
# to the checkpoint, and SUBWORDS to the flags of `prepare` for the vocabulary that lies beside it.
# PLAN gets the stages up to `distill`.
TEACHER=$1
SUBWORDS=(--vocab-size 8000)
PLAN=(prepare teacher:prepare distill:teacher)
if [[ -d "$TEACHER" ]]; then TEACHER="$TEACHER/teacher.pt"; fi
if [[ -n "$TEACHER" ]]; then
    BESIDE=$(dirname "$TEACHER")
    SUBWORDS=(--sentencepiece "$BESIDE/sentencepiece.model" --dict "$BESIDE/dict.txt")
    PLAN=(prepare distill:prepare)
fi
