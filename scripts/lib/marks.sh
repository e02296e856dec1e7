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
    if [[ -e "$done" || (-e "$begun" && "$(<"$begun")" != "$2") ]]; then set_aside "$1" "$3"; fi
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
    python "$PLUGIN/workflows/neutral.py" "${1%$'\n'*}" "${2%$'\n'*}"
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

# set_aside NAME FOLDER: make room for a stage's new output. Keep the old, and its mark if it had finished.
set_aside() {
    local folder=$2 number=1
    if [[ ! -d "$folder" ]]; then return; fi
    if [[ -z "$(ls -A "$folder")" ]]; then
        rmdir "$folder"
        return
    fi
    while [[ -e "$folder.old$number" ]]; do number=$((number + 1)); done
    rm -f "$folder.old$number.mark" # The user may have removed an old folder, and left this.
    if [[ -e "$WORK/$1.done" ]]; then mv "$WORK/$1.done" "$folder.old$number.mark"; fi
    mv "$folder" "$folder.old$number"
    echo "== the earlier $folder is now $folder.old$number" >&2
}

# find_earlier FOLDER INPUTS COMMAND...: print the folder, if one was set aside, that this command made of these inputs.
find_earlier() {
    local mark
    if [[ -z "$1" ]]; then return; fi
    for mark in "$1".old*.mark; do
        if [[ -d "${mark%.mark}" ]] && same_record "$(sed '$d' "$mark")" "$(record_of "${@:2}")"; then
            echo "${mark%.mark}"
            return
        fi
    done
}

# bring_back NAME FOLDER EARLIER: make an earlier output the stage's own again. What was built on it then stands too.
bring_back() {
    set_aside "$1" "$2"
    rm -f "$WORK/$1.done" "$WORK/$1.begun"
    mv "$3" "$2"
    mv "$3.mark" "$WORK/$1.done"
    echo "== $1: done before, and brought back from $3" >&2
}

# keep_mark_on_failure NAME: if this subshell fails, put the stage's mark back.
# That is for a stage without a folder of its own, such as distill. It replaces its result only as it succeeds.
keep_mark_on_failure() {
    KEPT_PATH="$WORK/$1.done"
    if [[ -e "$KEPT_PATH" ]]; then
        KEPT_MARK=$(<"$KEPT_PATH")
        trap 'if [[ ! -e "$KEPT_PATH" ]]; then echo "$KEPT_MARK" >"$KEPT_PATH"; fi' EXIT
    fi
}
