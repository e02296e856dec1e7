# What the recipes share. Source it with the run's name. It sets PLUGIN, DATA and WORK.
#   OUT=folder   where data-bin/NAME and checkpoints/NAME go (default: the checkout)
#   SMOKE=1      tiny models and a few updates, to check that every stage runs
#   TRAIN_FLAGS  more flags for each fairseq-train, such as --fp16
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
if ! command -v fairseq-ext >/dev/null; then PATH="$ROOT/.venv/bin:$PATH"; fi
PLUGIN=$(fairseq-ext path)

# enter NAME: from here on, work in the folders of that run.
enter() {
    DATA="${OUT:-$ROOT}/data-bin/$1${SMOKE:+-smoke}"
    WORK="${OUT:-$ROOT}/checkpoints/$1${SMOKE:+-smoke}"
    DATA_STAGES=() # The stages so far that wrote to $DATA.
    mkdir -p "$WORK"
}
enter "$1"
source "$ROOT/scripts/lib/corpora.sh"

CARDS=0
if command -v nvidia-smi >/dev/null; then
    CARDS=$(python -c 'import torch; from fairseq_ext.checkpoints.placement import has_usable_gpu
print(has_usable_gpu() * torch.cuda.device_count())')
    if ((CARDS == 0)); then export CUDA_VISIBLE_DEVICES=; fi
fi
# fairseq-train would take every card, and multiply the batch. These flags are no part of a stage's mark.
SPREAD=(--distributed-world-size 1)
SMOKE_FLAGS=() # With SMOKE=1, each training gets these too.

# stage NAME COMMAND...: print the command and run it, unless that very command has finished before
# on the same inputs. Its output is a log. A stopped training goes on where it was saved.
stage() {
    local name=$1 command=("${@:2}") done="$WORK/$1.done" begun="$WORK/$1.begun" saves inputs record
    saves=$(value_of --save-dir "$@")
    if [[ -n "$saves" ]]; then
        command+=(--log-file "$WORK/$name.log" --log-format simple --no-epoch-checkpoints)
        command+=(--num-workers 0 ${TRAIN_FLAGS:-} ${SMOKE:+--max-update 2 "${SMOKE_FLAGS[@]}"})
    fi
    inputs=$(inputs_of "$name" "${command[@]}")
    record="$(without_places "${command[*]}")"$'\n'"after $inputs"
    if [[ "$2 $3" == @(fairseq-ext\ @(prepare|distill|align|import-hf)|fairseq-preprocess\ *) ]]; then
        DATA_STAGES+=("$name")
    fi

    if [[ -e "$done" ]] && same_record "$(sed '$d' "$done")" "$record"; then
        echo "== $name: done before" >&2
        return
    fi
    if [[ -e "$done" || (-e "$begun" && "$(<"$begun")" != "$inputs") ]]; then set_aside "$saves"; fi
    set_aside "$(value_of '@(--out|--destdir)' "$@")"
    rm -f "$done"
    echo "$inputs" >"$begun"
    if [[ -n "$saves" ]]; then command=("${@:2}" "${SPREAD[@]}" "${command[@]:$#-1}"); fi
    echo "== $name:$(printf ' %q' "${command[@]}")" >&2
    "${command[@]}" >&2
    printf '%s\nfinished %s\n' "$record" "$(date) $RANDOM" >"$done"
    rm "$begun"
}

# same_record OLD NEW: whether they differ in nothing that can change a result, such as a logging flag.
same_record() {
    if [[ "$1" == "$2" ]]; then return 0; fi
    if [[ "${1##*$'\n'}" != "${2##*$'\n'}" ]]; then return 1; fi # The last line is the inputs' checksum.
    python "$PLUGIN/cli/pipeline/neutral.py" "${1%$'\n'*}" "${2%$'\n'*}"
}

# inputs_of NAME WORD...: a checksum of the text and the model that the words name, and of the marks of the data
# stages and of each stage whose folder they name. So a stage is redone after any that it builds on.
inputs_of() {
    local file name
    {
        for file in "$WORK"/*.done; do
            name=$(basename "$file" .done)
            if [[ "$name" == "$1" ]]; then continue; fi
            if [[ " ${DATA_STAGES[*]} " == *" $name "* || "$*" == *"$WORK/$name/"* ]]; then cat "$file"; fi
        done
        while (($# > 1)); do
            if [[ "$1" == import-hf && -d "$2" ]]; then find -L "$2" -maxdepth 1 -type f -print0 | sort -z | xargs -0r cat; fi
            if [[ "$1" == --@(train|valid|test|extra|prompts)?(pref) ]]; then
                for file in "$2" "$2".*; do
                    if [[ -f "$file" ]]; then cat "$file"; fi
                done
            fi
            shift
        done
    } | cksum
}

# without_places TEXT: with names for the folders, so that moving them redoes nothing.
without_places() {
    local text=${1//"$WORK"/WORK}
    text=${text//"$DATA"/DATA}
    text=${text//"$PLUGIN"/PLUGIN}
    text=${text//"$ROOT"/ROOT}
    echo "${text//" $TEXT/"/ TEXT/}"
}

# value_of PATTERN WORD...: the word after the flag that matches, if there is one.
value_of() {
    local pattern=$1
    while shift && (($# > 1)); do
        if [[ "$1" == $pattern ]]; then echo "$2" && return; fi
    done
}

# set_aside FOLDER: make room for a stage's new output, and keep the old.
set_aside() {
    local number=1
    if [[ -d "$1" ]]; then
        while [[ -e "$1.old$number" ]]; do number=$((number + 1)); done
        mv "$1" "$1.old$number"
        echo "== the earlier $1 is now $1.old$number" >&2
    fi
}
