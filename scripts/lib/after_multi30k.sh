# For a script that goes on from multi30k.sh. Source it with the ready teacher, if any. It sets TEACHER.
[[ -e "$WORK/align.done" ]] || stop "run scripts/multi30k.sh first, with the same arguments"
DATA_STAGES=(prepare distill align)
smoke_pairs en de
source "$ROOT/scripts/lib/ready_teacher.sh" "$1"
TEACHER=${TEACHER:-$WORK/teacher/checkpoint_best.pt}
