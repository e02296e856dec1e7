"""Compile each Triton kernel for two cards, which needs none, and print its widest load."""

import re

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fairseq_ext.ops import triton_ctc, triton_loss


def build(kernel, types, constants, warps, aligned=()):
    signature = dict(
        zip(kernel.arg_names, types.split() + ["constexpr"] * len(constants), strict=True)
    )
    hints = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in aligned}
    for card in (80, 90):
        source = ASTSource(kernel, signature, constants, hints)
        target = GPUTarget("cuda", card, 32)
        code = triton.compile(source, target, {"num_warps": warps}).asm
        loads = re.findall(r"ld\.global(?:\.v(\d))?\.b(\d+)", code["ptx"])
        widest = max(int(count or 1) * int(bits) for count, bits in loads)
        print(kernel.__name__, types.split()[0], f"sm_{card}", widest, bool(code["cubin"]))


for logits, smooth, gradient in (
    ("fp32", False, False),
    ("fp16", True, True),
    ("bf16", False, True),
):
    build(
        triton_loss.loss_rows,
        f"*{logits} *i64 *i64 *fp32 *fp32 i32 i32 i32 fp32 fp32 fp32 fp32",
        {
            "SMOOTH": smooth,
            "GRADIENT": gradient,
            "BLOCK": triton_loss.BLOCK,
            "SLOTS": triton_loss.SLOTS,
        },
        triton_loss.WARPS,
        aligned=("logits", "stride"),
    )
build(triton_ctc.forward_backward, "*fp32 *i64 *i64 *i64 *fp32 i32 i32", {"BLOCK": 128}, 4)
