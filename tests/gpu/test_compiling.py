import os
import re
import subprocess
import sys

import pytest

from tests.support import PLUGIN, ROOT


@pytest.mark.slow
def test_every_kernel_compiles_for_sm_80_and_sm_90(tmp_path):
    """In another process, since this one may be running Triton's interpreter."""
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.gpu.compile_kernels"]
    output = subprocess.check_output(command, cwd=ROOT, env=variables, text=True)
    built = [line.split() for line in output.splitlines()]
    source = "".join(file.read_text() for file in PLUGIN.rglob("*.py"))
    kernels = re.findall(r"@triton\.jit.*\ndef ([a-z]\w+)", source)
    assert {(name, card) for name, _, card, _, done in built if done == "True"} == {
        (name, card) for name in kernels for card in ("sm_80", "sm_90")
    }
    assert {bits for name, _, _, bits, _ in built if name == "loss_rows"} == {"128"}
