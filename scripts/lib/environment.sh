# Use the active environment if it has fairseq-ext; else the checkout's .venv, made if need be.
# Source it with EXTRAS set to the pip extras that are needed. PYTHON chooses the interpreter.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
if ! command -v fairseq-ext >/dev/null || [[ "${VIRTUAL_ENV:-}" == "$ROOT/.venv" ]]; then
    if [[ ! -x "$ROOT/.venv/bin/pip" ]]; then
        if ! "${PYTHON:=python3}" -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))'; then
            echo "The default fairseq build needs Python 3.11 or 3.12: set PYTHON=python3.12" >&2
            exit 1
        fi
        "$PYTHON" -m venv "$ROOT/.venv"
    fi
    PATH="$ROOT/.venv/bin:$PATH"
    STAMP="$ROOT/.venv/installed-$EXTRAS"
    if [[ "$ROOT/constraints.txt" -nt "$STAMP" || "$ROOT/setup.py" -nt "$STAMP" ]]; then
        echo "== installing into $ROOT/.venv" >&2
        (cd "$ROOT" && pip install --quiet --constraint constraints.txt --editable ".[$EXTRAS]")
        touch "$STAMP"
    fi
fi
