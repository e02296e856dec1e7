# Getting text into the folder $TEXT. Each file there may be plain, or end in .gz, .bz2 or .xz.
# These functions stop the recipe through `set -e`, so do not call them in a condition.

stop() {
    echo "$1" >&2
    exit 1
}

# lock --shared|--exclusive FILE: wait for that lock, and keep it until this subshell ends.
lock() {
    local descriptor status=0
    exec {descriptor}<>"$2" # On NFS, a shared lock needs a file that is open for reading.
    flock "$1" --nonblock --conflict-exit-code 75 "$descriptor" || status=$?
    if ((status == 75)); then
        echo "== waiting for another process, which holds $2" >&2
        flock "$1" "$descriptor"
    elif ((status != 0)); then
        echo "== cannot lock $2, so run only one recipe at a time in that folder" >&2
    fi
}

# claim FILE: let no other process write FILE.partial until this subshell ends, and remove what is left of it then.
claim() {
    CLAIMED="$1.partial"
    mkdir -p "$(dirname "$1")"
    lock --exclusive "$CLAIMED"
    trap 'rm -f "$CLAIMED"' EXIT
}

# find_text FILE: print the name under which the file is there, plain or compressed; or else FILE.
find_text() {
    local file
    for file in "$1"{,.gz,.bz2,.xz}; do
        if [[ -e "$file" ]]; then echo "$file" && return; fi
    done
    echo "$1"
}

# read_text FILE: print it, decompressed.
read_text() {
    case "${1%.partial}" in
        *.gz) gzip --decompress ;;
        *.bz2) bzip2 --decompress ;;
        *.xz) xz --decompress ;;
        *) cat ;;
    esac <"$1"
}

# is_whole FILE: whether it is the archive or the text that its name says, and not empty or a web page.
is_whole() {
    local start page='^[^[:alnum:]<]*<(!doctype|!--|\?xml|html|head|body|meta|script)'
    case "${1%.partial}" in
        *.zip) unzip -tq "$1" >/dev/null ;;
        *.tgz) start=$(tar -tzf "$1") && [[ -n "$start" ]] ;;
        *)
            start=$(read_text "$1" | { head -c 1000 | LC_ALL=C tr -d '\0' | LC_ALL=C tr A-Z a-z && cat >/dev/null; }) &&
                [[ -n "$start" && ! "$start" =~ $page ]]
            ;;
    esac
}

# check FILE: stop at a bad file. It may be the user's own, so it stays.
check() {
    is_whole "$1" || stop "$1 is empty, cut short or not what its name says; replace or remove it, and run again"
}

# fetch URL FILE: keep the reply only if it is whole. Plain text shows that by its last newline alone.
fetch() (
    partial="$2.partial" advice="get the file another way, and save it as $2"
    claim "$2"
    if [[ -e "$2" ]]; then return; fi # Another process was first.
    curl --fail --location --create-dirs --output "$partial" "$1" || stop "cannot download $1; $advice"
    if ! is_whole "$partial" || [[ "$2" != *.@(zip|tgz|gz|bz2|xz) && $(tail -c 1 "$partial" | wc -l) -eq 0 ]]; then
        stop "the reply from $1 is empty, cut short or not the file; $advice"
    fi
    mv "$partial" "$2"
)

# download URL FILE: fetch the text unless it is there, plain or compressed.
download() {
    local file=$2
    if [[ "$file" == *.@(gz|bz2|xz) ]]; then file=${file%.*}; fi
    file=$(find_text "$file")
    if [[ -e "$file" ]]; then check "$file"; else fetch "$1" "$2"; fi
}

# extract ARCHIVE MEMBER: print one file of it.
extract() {
    if [[ "$1" == *.zip ]]; then unzip -p "$1" "$2"; else tar -xzOf "$1" "$2"; fi || {
        check "$1"
        stop "cannot take $2 out of $1"
    }
}

# unpack URL MEMBER: print one file of an archive, which is kept in $TEXT.
unpack() {
    local archive="$TEXT/${1##*/}"
    if [[ ! -e "$archive" ]]; then fetch "$1" "$archive"; fi
    extract "$archive" "$2"
}

# gather FILE COMMAND...: unless the file is in $TEXT, write it from what the command prints.
gather() (
    file=$(find_text "$TEXT/$1")
    if [[ -e "$file" ]]; then
        check "$file"
    else
        claim "$file"
        if [[ -e "$file" ]]; then return; fi # Another process was first.
        "${@:2}" >"$file.partial"
        is_whole "$file.partial" || stop "cannot make $file: '${*:2}' gave no text"
        mv "$file.partial" "$file"
    fi
)

download_multi30k() {
    local lang origin=https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d/data/task1/raw
    for lang in en de; do
        download "$origin/train.$lang.gz" "$TEXT/train.$lang.gz"
        download "$origin/val.$lang.gz" "$TEXT/valid.$lang.gz"
        download "$origin/test_2016_flickr.$lang.gz" "$TEXT/test.$lang.gz"
    done
}

# more_captions: print the other English captions of Multi30k's training images, without repeats and
# without any sentence of the three splits.
more_captions() {
    local name origin=https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d/data/task2/raw
    for name in train.{1..5}.en.gz; do download "$origin/$name" "$TEXT/task2/$name" >&2; done
    {
        for name in train valid test; do read_text "$(find_text "$TEXT/$name.en")" | awk '{ print "-", $0 }'; done
        for name in train.{1..5}.en; do read_text "$(find_text "$TEXT/task2/$name")" | awk '{ print "+", $0 }'; done
    } | tr -d '\r' | awk '{ $1 = $1; line = substr($0, 3) } !seen[line]++ && $1 == "+" && line != "" { print line }'
}

download_wikitext2() {
    local split origin=https://raw.githubusercontent.com/pytorch/examples/77f55b9/word_language_model/data/wikitext-2
    for split in train valid test; do download "$origin/$split.txt" "$TEXT/$split.txt"; done
}

download_instructions() {
    local split origin=https://raw.githubusercontent.com/yizhongw/self-instruct/0b26cca
    local files=("$TEXT"/self-instruct/{seed_tasks,user_oriented_instructions}.jsonl)
    download "$origin/data/seed_tasks.jsonl" "${files[0]}"
    download "$origin/human_eval/user_oriented_instructions.jsonl" "${files[1]}"
    # The training split comes last, since a recipe takes it to mean that nothing is missing.
    for split in valid test train; do
        gather "$split.jsonl" python "$ROOT/scripts/instructions.py" "$split" "${files[@]}"
    done
}

# copy_text FILE COPY RANGE: write these lines of the file, or all for an empty range, decompressed.
copy_text() (
    claim "$2"
    if [[ "$2" -nt "$1" ]]; then return; fi # Another process was first.
    read_text "$1" | sed -n "${3}p" >"$2.partial"
    mv "$2.partial" "$2"
)

# plain_text LINES FILE...: move TEXT to a folder with these files decompressed, for fairseq-preprocess.
# With SMOKE=1 it has only their first LINES.
plain_text() {
    local file copy
    for file in "${@:2}"; do
        copy="$WORK/text/$file" file=$(find_text "$TEXT/$file")
        if [[ ! "$copy" -nt "$file" ]]; then
            [[ -e "$file" ]] || stop "found no $file, plain or compressed"
            check "$file"
            copy_text "$file" "$copy" "${SMOKE:+1,$1}"
        fi
    done
    TEXT="$WORK/text"
}

# smoke_pairs SOURCE TARGET [FILE...]: with SMOKE=1, take 20 pairs a split, and train tiny translators.
smoke_pairs() {
    if [[ -n "${SMOKE:-}" ]]; then
        plain_text 20 {train,valid,test}.{"$1","$2"} "${@:3}"
        SMOKE_FLAGS=(--{encoder,decoder}-{layers=1,embed-dim=32,ffn-embed-dim=32,attention-heads=2})
        SAMPLES=(2)
        SMOKE_TARGETS=(--from "$TEXT/train.${TARGET:-$2}")
        if (($# > 2)); then SMOKE_TARGETS+=(--extra-from "$TEXT/$3" --keep-copies); fi
    fi
}

# distill_stage NAME FOLDER FLAG...: a stage that runs `fairseq-ext distill`. With SMOKE=1 the teacher has
# learnt nothing, and all that it writes is dropped. So the text of smoke_pairs then takes its place.
distill_stage() {
    stage "$1" fairseq-ext distill "${@:2}" ${SMOKE:+--max-dropped 1}
    if [[ -n "${SMOKE:-}" ]]; then stage "$1-smoke" fairseq-ext distill "$2" "${SMOKE_TARGETS[@]}"; fi
}
