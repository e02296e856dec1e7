# Getting text into the folder $TEXT. Each file there may be plain or gzipped.

# download URL FILE: fetch the file unless it is there, plain or gzipped.
download() {
    if [[ ! -e "${2%.gz}" && ! -e "${2%.gz}.gz" ]]; then
        if ! curl --fail --location --create-dirs --output "$2.partial" "$1"; then
            echo "cannot download $1; get the file another way, and save it as $2" >&2
            exit 1
        fi
        mv "$2.partial" "$2"
    fi
}

# unpack URL MEMBER: print one file of an archive, which is kept in $TEXT.
unpack() {
    local archive="$TEXT/${1##*/}"
    download "$1" "$archive"
    if [[ "$archive" == *.zip ]]; then unzip -p "$archive" "$2"; else tar -xzOf "$archive" "$2"; fi
}

# gather FILE COMMAND...: unless the file is in $TEXT, write it from what the command prints.
gather() {
    if [[ ! -e "$TEXT/$1" && ! -e "$TEXT/$1.gz" ]]; then
        mkdir -p "$TEXT"
        "${@:2}" >"$TEXT/$1.partial"
        mv "$TEXT/$1.partial" "$TEXT/$1"
    fi
}

download_multi30k() {
    local lang origin=https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d/data/task1/raw
    for lang in en de; do
        download "$origin/train.$lang.gz" "$TEXT/train.$lang.gz"
        download "$origin/val.$lang.gz" "$TEXT/valid.$lang.gz"
        download "$origin/test_2016_flickr.$lang.gz" "$TEXT/test.$lang.gz"
    done
}

download_wikitext2() {
    local split origin=https://raw.githubusercontent.com/pytorch/examples/main/word_language_model/data/wikitext-2
    for split in train valid test; do download "$origin/$split.txt" "$TEXT/$split.txt"; done
}

# plain_text LINES FILE...: move TEXT to a folder with these files unzipped, for fairseq-preprocess.
# With SMOKE=1 it has only their first LINES.
plain_text() {
    local file copy
    mkdir -p "$WORK/text"
    for file in "${@:2}"; do
        copy="$WORK/text/$file" file="$TEXT/$file"
        if [[ ! -e "$file" ]]; then file+=.gz; fi
        if [[ ! "$copy" -nt "$file" ]]; then
            gzip --decompress --stdout --force "$file" | sed -n "${SMOKE:+1,$1}p" >"$copy.partial"
            mv "$copy.partial" "$copy"
        fi
    done
    TEXT="$WORK/text"
}

# smoke_pairs SOURCE TARGET: with SMOKE=1, take 20 pairs a split, and train tiny translators.
smoke_pairs() {
    if [[ -n "${SMOKE:-}" ]]; then
        plain_text 20 {train,valid,test}.{"$1","$2"}
        SMOKE_FLAGS=(--{encoder,decoder}-{layers=1,embed-dim=32,ffn-embed-dim=32,attention-heads=2})
        SAMPLES=(2)
    fi
}
