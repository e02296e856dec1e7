# What the recipes share. Source it with the run's name. It sets PLUGIN, DATA and WORK.
#   OUT=folder   where data-bin/NAME and checkpoints/NAME go (default: the checkout)
#   SMOKE=1      tiny models and a few updates, to check that every stage runs
#   STAGES       the stages to run, such as "distill align" (default: all)
#   TRAIN_FLAGS  more flags for each fairseq-train; STUDENT_FLAGS and the like are for one stage
#   PRECISION    bf16, fp16 or fp32, on cards (default: bf16 if all have it, and else fp16)
# Whether a stage is done, goes on or is set aside is decided in fairseq_ext/workflows, through stage.py.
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
source "$ROOT/scripts/lib/commands.sh"
source "$ROOT/scripts/lib/corpora.sh"
source "$ROOT/scripts/lib/cards.sh"

SMOKE_FLAGS=() # With SMOKE=1, each training gets these too.
UPDATE_FREQ=1  # The batches of an update, on all cards together. It is no part of a stage's mark.
PLANNED=()     # The stages, as `plan` was given them.
ELSEWHERE=()   # NAME=FOLDER, for each stage whose mark is not in $WORK.
OUTDATED=()    # The stages that were not chosen, and whose inputs have changed since they ran.
read -ra CHOSEN <<<"${STAGES:-}"

# plan NAME[:NEEDS]...: name the stages, each after those that it needs. Commas or spaces part the NEEDS.
# Stop if STAGES cannot be run.
plan() {
    PLANNED=("$@")
    runner check-choice "${CHOSEN[@]}"
    warn_of_unused_flags
}

# stage NAME COMMAND...: print the command and run it, unless that very command has finished before
# on the same inputs. Its output is a log. A stopped training goes on where it was saved.
stage() {
    local name=$1 command=("${@:2}")
    if is_training "${command[@]}"; then
        command+=(--log-file "$WORK/$name.log" --log-format simple --no-epoch-checkpoints)
        command+=(--num-workers 0 ${TRAIN_FLAGS:-} ${SMOKE:+--max-update 2 "${SMOKE_FLAGS[@]}"})
    fi
    command+=($(flags_of "$name"))
    if [[ "$2 $3" == @(fairseq-ext\ @(prepare|distill|align|import-hf)|fairseq-preprocess\ *) ]]; then
        DATA_STAGES+=("$name")
    fi

    if is_chosen "$name"; then
        runner run "$name" -- "${command[@]}" >&2
    else
        OUTDATED+=($(runner outdated "$name" -- "${command[@]}"))
    fi
}

# report NAME FILE COMMAND...: a stage whose output is a result, which also goes to FILE in $WORK.
# It runs whenever it is chosen, so its mark serves only the stages that need it.
# A COMMAND that is a function announces its own commands.
report() (
    name=$1
    file="$WORK/$2"
    shift 2
    if ! is_chosen "$name"; then return 0; fi

    # The command may be a function of this shell, so the shell holds the locks, and runs it.
    locks=$(runner locks "$name")
    while read -r kind path; do lock "$kind" "$path"; done <<<"$locks"
    runner check-needs "$name"

    rm -f "$WORK/$name.done"
    trap 'rm -f "$file.partial"' EXIT
    command=("$@" $(flags_of "$name"))
    if [[ $(type -t "$1") != function ]]; then command=(announce "$name" "${command[@]}"); fi
    "${command[@]}" | tee "$file.partial"
    mv "$file.partial" "$file"
    touch "$WORK/$name.done"
)

# runner ACTION ARGUMENT...: call the stage runner, with what the recipe knows so far.
runner() {
    NODES=$NODES CARDS=$CARDS PRECISION=$PRECISION UPDATE_FREQ=$UPDATE_FREQ python "$ROOT/scripts/stage.py" \
        --work="$WORK" --data="$DATA" --plugin="$PLUGIN" --root="$ROOT" --text="${TEXT:-}" \
        "${PLANNED[@]/#/--plan=}" "${ELSEWHERE[@]/#/--elsewhere=}" \
        "${DATA_STAGES[@]/#/--data-stage=}" "${OUTDATED[@]/#/--outdated=}" "$@"
}

# is_chosen NAME: whether the stage is to run. NAME-smoke is a part of NAME.
is_chosen() {
    ((${#CHOSEN[@]} == 0)) || is_among "${1%-smoke}" "${CHOSEN[@]}"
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

# warn_of_unused_flags: name each variable of flags that is for no stage. Other programs have such variables too.
warn_of_unused_flags() {
    local entry variable known=(TRAIN_FLAGS)
    for entry in "${PLANNED[@]}"; do known+=("$(variable_of "${entry%%:*}")"); done
    for variable in $(compgen -e); do
        if [[ "$variable" == *_FLAGS && "${!variable}" == --* ]] && ! is_among "$variable" "${known[@]}"; then
            echo "== warning: $variable is for no stage. This recipe reads: ${known[*]}" >&2
        fi
    done
}
