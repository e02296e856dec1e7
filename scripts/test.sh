#!/usr/bin/env bash
# Run the tests, after installing what they need. Arguments go to pytest.
# FAIRSEQ_EXT_CORPORA names a folder of real corpora; the tests that read them skip without it.
EXTRAS=test
source "$(dirname "$0")/lib/environment.sh"
cd "$ROOT"
# xdist would leave the files with few tests to the end, and those take the longest.
OMP_NUM_THREADS=1 python -m pytest --numprocesses logical --maxprocesses 4 --dist loadfile \
    --no-loadscope-reorder "$@"
