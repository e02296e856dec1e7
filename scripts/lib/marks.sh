# The marks that say which stages have finished. $WORK/NAME.done has the command, a checksum of its inputs,
# and the time. NAME.begun has that checksum while the stage runs. Neither holds anything of the hardware.

# is_done NAME COMMAND...: whether that command has finished on the present inputs.
is_done() {
    local mark="$WORK/$1.done"
    [[ -e "$mark" ]] && same_record "$(sed '$d' "$mark")" "$(record_of "$(inputs_of "$@")" "${@:2}")"
}

# is_outdated NAME COMMAND...: whether the stage has finished, with whatever flags, on other inputs.
is_outdated() {
    local mark="$WORK/$1.done"
    [[ -e "$mark" ]] && ! grep --quiet --line-regexp --fixed-strings "after $(inputs_of "$@")" "$mark"
}

# begin NAME INPUTS SAVES: take the stage's mark away. Its saves stay only if it was stopped on these inputs.
begin() {
    local done="$WORK/$1.done" begun="$WORK/$1.begun"
    if [[ -e "$done" || (-e "$begun" && "$(<"$begun")" != "$2") ]]; then set_aside "$3"; fi
    rm -f "$done"
    echo "$2" >"$begun"
}

# finish NAME INPUTS COMMAND...: write the stage's mark, so that another process sees all of it or none.
finish() {
    local done="$WORK/$1.done"
    printf '%s\nfinished %s\n' "$(record_of "${@:2}")" "$(date) $RANDOM" >"$done.partial"
    mv "$done.partial" "$done"
    rm "$WORK/$1.begun"
}

# record_of INPUTS COMMAND...: print a mark, without its time.
record_of() {
    without_places "${*:2}"
    echo "after $1"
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

# set_aside FOLDER: make room for a stage's new output, and keep the old.
set_aside() {
    local number=1
    if [[ -d "$1" ]]; then
        while [[ -e "$1.old$number" ]]; do number=$((number + 1)); done
        mv "$1" "$1.old$number"
        echo "== the earlier $1 is now $1.old$number" >&2
    fi
}
