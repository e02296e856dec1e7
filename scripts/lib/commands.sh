# What recipe.sh and launch.sh both do with a stage's command.

# announce NAME COMMAND...: print the command and run it.
announce() {
    echo "== $1:$(printf ' %q' "${@:2}")" >&2
    "${@:2}"
}

# is_training COMMAND...: whether it saves checkpoints.
is_training() {
    is_among --save-dir "$@"
}

# is_among WORD WORD...: whether the first word is one of the others.
is_among() {
    local word
    for word in "${@:2}"; do
        if [[ "$word" == "$1" ]]; then return 0; fi
    done
    return 1
}
