#!/usr/bin/env bash
# Install if need be, then run both methods on generated text. It needs no GPU and no download of data.
EXTRAS=report
source "$(dirname "$0")/lib/environment.sh"
RUNS="${OUT:-$ROOT}/checkpoints"
TOY="$RUNS/toy-text${SMOKE:+-smoke}"
python "$ROOT/scripts/toy_corpus.py" "$TOY" ${SMOKE:+200}

echo "== training for a few minutes; follow it with: tail -f $RUNS/toy-*.log" >&2
export OMP_NUM_THREADS=1
set -m # Each recipe gets a process group, so that an interrupt can stop all of it.
trap 'for job in $(jobs -p); do kill -- "-$job"; done 2>/dev/null' EXIT
declare -A JOBS
for recipe in toy-language toy-translation; do
    bash "$ROOT/scripts/$recipe.sh" "$TOY" </dev/null &>"$RUNS/$recipe.log" &
    JOBS[$recipe]=$!
done
for recipe in toy-language toy-translation; do
    if ! wait "${JOBS[$recipe]}"; then
        tail -n 20 "$RUNS/$recipe.log" >&2
        echo "$recipe failed; its log is $RUNS/$recipe.log" >&2
        exit 1
    fi
done

python "$ROOT/scripts/quickstart_summary.py" "$TOY" "$RUNS"/toy-{language,translation}"${SMOKE:+-smoke}"
