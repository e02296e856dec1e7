# Use the active environment if it has fairseq-ext and fairseq; else the checkout's .venv, made if need be.
# Source it with EXTRAS set to the pip extras that are needed. PYTHON chooses the interpreter.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)

# Whether pip installs fairseq for this interpreter. One that is too old for the package fails too.
gets_fairseq() {
    PYTHONPATH="$ROOT" "$1" -c \
        'import sys, fairseq_ext.extras as e; sys.exit(not e.has_default_fairseq())' 2>/dev/null
}

# Stop, with the reason in $1, and say what works.
refuse() {
    echo "This script needs fairseq, which pip installs only on Linux x86-64 with Python 3.11 or 3.12." >&2
    echo "$1" >&2
    echo "To translate with an exported model, on any system, run: pip install ./install/small" >&2
    exit 1
}

make_environment() {
    local python
    local candidates=(python3 python3.12 python3.11)
    if [[ -n "${PYTHON:-}" ]]; then
        candidates=("$PYTHON")
    fi
    for python in "${candidates[@]}"; do
        if gets_fairseq "$python"; then
            "$python" -m venv "$ROOT/.venv"
            return
        fi
    done
    refuse "This is $(uname -sm) with $("${candidates[0]}" --version 2>&1). To choose another Python, set PYTHON."
}

if ! command -v fairseq-ext >/dev/null || ! command -v fairseq-train >/dev/null ||
    [[ "${VIRTUAL_ENV:-}" == "$ROOT/.venv" ]]; then
    if [[ ! -x "$ROOT/.venv/bin/pip" ]]; then
        make_environment
    fi
    PATH="$ROOT/.venv/bin:$PATH"
    STAMP="$ROOT/.venv/installed-$EXTRAS"
    if [[ "$ROOT/constraints.txt" -nt "$STAMP" || "$ROOT/setup.py" -nt "$STAMP" ]]; then
        if ! gets_fairseq "$ROOT/.venv/bin/python"; then
            refuse "$ROOT/.venv has $(python --version 2>&1) on $(uname -sm). Move it away, and a new one is made."
        fi
        echo "== installing into $ROOT/.venv" >&2
        (cd "$ROOT" && pip install --quiet --constraint constraints.txt --editable ".[$EXTRAS]")
        touch "$STAMP"
    fi
fi
