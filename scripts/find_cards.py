"""Print the number of usable cards, and the best precision that all of them have."""

from fairseq_ext.workflows.make_student.hardware import all_have_bfloat16, count_cards

cards = count_cards()
if cards == 0:
    print(0, "fp32")
elif all_have_bfloat16(cards):
    print(cards, "bf16")
else:
    print(cards, "fp16")
