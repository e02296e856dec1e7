# A recipe's stages: which there are, which the user has chosen in STAGES, and what each needs.
PLANNED=()               # Their names, in order.
declare -A NEEDS=()      # For each, all the stages that it builds on, directly or not.
declare -A FOLDER_OF=()  # The folder of its mark, if that is not $WORK.
declare -A OUTDATED=()   # Those that were not chosen, and whose inputs have changed since they ran.
read -ra CHOSEN <<<"${STAGES:-}"

# plan NAME[:NEEDS]...: name the stages, each after those that it needs. Commas or spaces part the NEEDS.
# Stop if STAGES cannot be run.
plan() {
    local entry name need needs
    for entry in "$@"; do
        name=${entry%%:*}
        IFS=', ' read -ra needs <<<"${entry:${#name}+1}"
        PLANNED+=("$name")
        for need in "${needs[@]}"; do NEEDS[$name]+=" ${NEEDS[$need]:-} $need"; done
        NEEDS[$name]=$(printf '%s\n' ${NEEDS[$name]:-} | awk '!seen[$0]++')
    done

    for name in "${CHOSEN[@]}"; do
        is_among "$name" "${PLANNED[@]}" || stop "STAGES names $name, but this recipe has only: ${PLANNED[*]}"
    done
    for name in "${PLANNED[@]}"; do
        if is_chosen "$name"; then check_needs "$name" "${CHOSEN[@]:-${PLANNED[@]}}"; fi
    done
    warn_of_unused_flags
}

# warn_of_unused_flags: name each variable of flags that is for no stage. Other programs have such variables too.
warn_of_unused_flags() {
    local name variable known=(TRAIN_FLAGS)
    for name in "${PLANNED[@]}"; do known+=("$(variable_of "$name")"); done
    for variable in $(compgen -e); do
        if [[ "$variable" == *_FLAGS && "${!variable}" == --* ]] && ! is_among "$variable" "${known[@]}"; then
            echo "== warning: $variable is for no stage. This recipe reads: ${known[*]}" >&2
        fi
    done
}

# check_needs NAME COMING...: stop unless each stage that it needs has finished, or is one of the coming.
check_needs() {
    local need missing=()
    for need in ${NEEDS[$1]:-}; do
        if is_among "$need" "${@:2}"; then continue; fi
        if [[ ! -e "${FOLDER_OF[$need]:-$WORK}/$need.done" || -n "${OUTDATED[$need]:-}" ]]; then
            missing+=("$need")
        fi
    done
    if ((${#missing[@]} > 0)); then
        stop "the stage $1 needs these to finish first, on their present inputs: ${missing[*]}"
    fi
}

# is_chosen NAME: whether the stage is to run. NAME-smoke is a part of NAME.
is_chosen() {
    ((${#CHOSEN[@]} == 0)) || is_among "${1%-smoke}" "${CHOSEN[@]}"
}

# is_among WORD WORD...: whether the first word is one of the others.
is_among() {
    [[ " ${*:2} " == *" $1 "* ]]
}

# hold NAME: until this subshell ends, let no other process run that stage, or redo one that it needs.
hold() {
    local name=${1%-smoke} need
    for need in ${NEEDS[$name]:-}; do lock --shared "${FOLDER_OF[$need]:-$WORK}/.$need.lock"; done
    lock --exclusive "$WORK/.$name.lock"
    check_needs "$name"
}
