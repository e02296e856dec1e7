# Shared by the recipes. Source it after setting NAME.
#   OUT=folder   where data-bin/NAME and checkpoints/NAME go (default: the checkout)
#   SMOKE=1      tiny models and a few updates, to check that every stage runs
#   TRAIN_FLAGS  more flags for each fairseq-train, such as --fp16
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
if ! command -v fairseq-ext >/dev/null; then PATH="$ROOT/.venv/bin:$PATH"; fi
PLUGIN=$(fairseq-ext path)
DATA="${OUT:-$ROOT}/data-bin/$NAME${SMOKE:+-smoke}"
WORK="${OUT:-$ROOT}/checkpoints/$NAME${SMOKE:+-smoke}"
mkdir -p "$WORK"

# stage NAME COMMAND...: run the command unless it has finished before. Its output is a log.
stage() {
    if [[ -e "$WORK/$1.done" ]]; then
        echo "== $1: done before; remove $WORK/$1.done to redo it" >&2
    else
        echo "== $1" >&2
        "${@:2}" >&2
        touch "$WORK/$1.done"
    fi
}

# train NAME FLAG...: fairseq-train into $WORK/NAME. A stopped run goes on where it was saved.
train() {
    stage "$1" fairseq-train "$DATA" --user-dir "$PLUGIN" --save-dir "$WORK/$1" \
        --log-file "$WORK/$1.log" --log-format simple --no-epoch-checkpoints --num-workers 0 \
        "${@:2}" ${TRAIN_FLAGS:-} ${SMOKE:+--max-update 2}
}

# adam RATE WARM-UP UPDATES: the flags for Adam with a linear warm-up and a linear decay.
adam() {
    echo --optimizer adam --adam-betas '(0.9,0.98)' --weight-decay 0.01 --clip-norm 1 --lr "$1" \
        --lr-scheduler polynomial_decay --warmup-updates "$2" --total-num-update "$3" --max-update "$3"
}

# download URL FILE: fetch the file unless it is there, plain or gzipped.
download() {
    if [[ ! -e "$2" && ! -e "${2%.gz}" ]]; then
        if ! curl --fail --location --create-dirs --output "$2.partial" "$1"; then
            echo "cannot download $1; get the file another way, and save it as $2" >&2
            exit 1
        fi
        mv "$2.partial" "$2"
    fi
}

# plain FILE: print the file, or else its gzipped twin.
plain() {
    if [[ -e "$1" ]]; then cat "$1"; else gzip --decompress --stdout "$1.gz"; fi
}

# read_runs RUN... -- FLAG...: set EVALUATION to a --path for each run's last checkpoint, and the flags.
read_runs() {
    EVALUATION=()
    while [[ "$1" != -- ]]; do
        EVALUATION+=(--path "$WORK/$1/checkpoint_last.pt")
        shift
    done
    EVALUATION+=("${@:2}")
}
