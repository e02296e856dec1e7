# What the recipes share. Source it with the run's name. It sets PLUGIN, DATA and WORK.
#   OUT=folder   where data-bin/NAME and checkpoints/NAME go (default: the checkout)
#   SMOKE=1      tiny models and a few updates, to check that every stage runs
#   STAGES       the stages to run, such as "distill align" (default: all)
#   TRAIN_FLAGS  more flags for each fairseq-train; STUDENT_FLAGS and the like are for one stage
#   PRECISION    bf16, fp16 or fp32, on cards (default: bf16 if all have it, and else fp16)
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
if ! command -v fairseq-ext >/dev/null; then PATH="$ROOT/.venv/bin:$PATH"; fi
PLUGIN=$(fairseq-ext path)
source "$ROOT/scripts/lib/switches.sh"

# enter NAME: from here on, work in the folders of that run.
enter() {
    DATA="${OUT:-$ROOT}/data-bin/$1${SMOKE:+-smoke}"
    WORK="${OUT:-$ROOT}/checkpoints/$1${SMOKE:+-smoke}"
    DATA_STAGES=() # The stages so far that wrote to $DATA.
    mkdir -p "$WORK"
}
enter "$1"
source "$ROOT/scripts/lib/corpora.sh"
source "$ROOT/scripts/lib/marks.sh"
source "$ROOT/scripts/lib/plan.sh"
source "$ROOT/scripts/lib/cards.sh"

SMOKE_FLAGS=() # With SMOKE=1, each training gets these too.
UPDATE_FREQ=1  # The batches of an update, on all cards together. It is no part of a stage's mark.

# stage NAME COMMAND...: print the command and run it, unless that very command has finished before
# on the same inputs. Its output is a log. A stopped training goes on where it was saved.
stage() {
    local name=$1 command=("${@:2}")
    if [[ -n "$(value_of --save-dir "$@")" ]]; then
        command+=(--log-file "$WORK/$name.log" --log-format simple --no-epoch-checkpoints)
        command+=(--num-workers 0 ${TRAIN_FLAGS:-} ${SMOKE:+--max-update 2 "${SMOKE_FLAGS[@]}"})
    fi
    command+=($(flags_of "$name"))
    if [[ "$2 $3" == @(fairseq-ext\ @(prepare|distill|align|import-hf)|fairseq-preprocess\ *) ]]; then
        DATA_STAGES+=("$name")
    fi

    if ! is_chosen "$name"; then
        if is_outdated "$name" "${command[@]}"; then OUTDATED[$name]=1; fi
    elif is_done "$name" "${command[@]}"; then
        echo "== $name: done before" >&2
    else
        run_stage "$name" "${command[@]}"
    fi
}

# run_stage NAME COMMAND...: run it under the stage's locks, and write its mark.
run_stage() (
    name=$1
    shift
    hold "$name"
    if is_done "$name" "$@"; then
        echo "== $name: done by another process" >&2
        return
    fi

    saves=$(value_of --save-dir "$@")
    out=$(value_of '@(--out|--destdir)' "$@")
    inputs=$(inputs_of "$name" "$@")
    if [[ -e "$WORK/$name.done" ]]; then
        echo "== the command or the inputs of $name have changed. It had finished as: $(head -1 "$WORK/$name.done")" >&2
    fi
    earlier=$(find_earlier "${saves:-$out}" "$inputs" "$@")
    if [[ -n "$earlier" ]]; then
        bring_back "$name" "${saves:-$out}" "$earlier"
        return
    fi

    if [[ -z "$saves$out" ]]; then keep_mark_on_failure "$name"; fi
    set_aside "$name" "$out"
    begin "$name" "$inputs" "$saves"
    if [[ -n "$saves" ]]; then
        train_on_cards "$name" "$@" >&2
    elif [[ "$1 $2" == "fairseq-ext distill" ]]; then
        distill_on_cards "$name" "$@" >&2
    else
        announce "$name" "$@" >&2
    fi
    finish "$name" "$inputs" "$@"
)

# report NAME FILE COMMAND...: a stage whose output is a result, which also goes to FILE in $WORK.
# It runs whenever it is chosen, so its mark serves only the stages that need it.
# A COMMAND that is a function announces its own commands.
report() (
    name=$1
    file="$WORK/$2"
    shift 2
    if ! is_chosen "$name"; then return 0; fi
    hold "$name"
    rm -f "$WORK/$name.done"
    trap 'rm -f "$file.partial"' EXIT
    command=("$@" $(flags_of "$name"))
    if [[ $(type -t "$1") != function ]]; then command=(announce "$name" "${command[@]}"); fi
    "${command[@]}" | tee "$file.partial"
    mv "$file.partial" "$file"
    touch "$WORK/$name.done"
)

# announce NAME COMMAND...: print the command and run it.
announce() {
    echo "== $1:$(printf ' %q' "${@:2}")" >&2
    "${@:2}"
}

# flags_of NAME: print the user's flags for that stage alone. Those of fast-model are in FAST_MODEL_FLAGS.
flags_of() {
    local variable=$(variable_of "$1")
    printf '%s' "${!variable:-}"
}

# variable_of NAME: print the name of the variable with that stage's flags.
variable_of() {
    local name=${1#[0-9]-} # No variable's name starts with a digit.
    local variable=${name//[^a-z0-9]/_}_FLAGS
    echo "${variable^^}"
}

# value_of PATTERN WORD...: the word after the flag that matches, if there is one.
value_of() {
    local pattern=$1
    while shift && (($# > 1)); do
        if [[ "$1" == $pattern ]]; then echo "$2" && return; fi
    done
}
