#!/usr/bin/env bash
# Run the tests on conda-forge's fairseq and Python 3.10. It needs micromamba. Arguments go to pytest.
# The default build is installed too, so that the two can exchange teachers.
EXTRAS=test
source "$(dirname "$0")/environment.sh"
FAIRSEQ_EXT_OTHER_BIN=$(dirname "$(command -v fairseq-train)")
export FAIRSEQ_EXT_OTHER_BIN

RELEASED=${RELEASED:-$ROOT/.venv-released}
if [[ ! -x "$RELEASED/bin/fairseq-train" ]]; then
    micromamba create --yes --prefix "$RELEASED" --channel conda-forge fairseq python=3.10 'pytorch=*=cpu*' pip
fi
PATH="$RELEASED/bin:$PATH"
pip install --quiet sacremoses sentencepiece filelock tabulate \
    pytest pytest-xdist tensorboardX transformers jinja2 matplotlib ctranslate2 triton onnx onnxruntime
pip install --quiet --no-deps --editable "$ROOT"
VIRTUAL_ENV='' "$ROOT/scripts/test.sh" "$@"
