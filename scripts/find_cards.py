"""Print the number of usable cards, and the best precision that all of them have."""

from fairseq_ext.checkpoints.placement import computes_bfloat16, count_cards

cards = count_cards()
if cards == 0:
    print(0, "fp32")
elif computes_bfloat16(cards):
    print(cards, "bf16")
else:
    print(cards, "fp16")
