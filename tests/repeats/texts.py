"""Model-written texts that loop, and others that repeat themselves rightly."""

import json
import random

from fairseq_ext.unlikelihood.chat.structured import (
    HELD_OUT,
    TRAINED,
    random_records,
    structured_task,
)

START = "The tide turns twice a day, and the ferry waits for it. "
LOOPS = {
    "a sentence": "The ferry is late again today. " * 14,
    "numbered": "".join(f"{n}. Try again.\n" for n in range(1, 28)),
    "numbered in bold": "".join(f"**Step {n}:** Lower the sail.\n" for n in range(95, 120)),
    "three items": "".join(f"{n + 1}) {('Red', 'Tall', 'Wet')[n % 3]}\n" for n in range(40)),
    "a word": "very " * 70,
    "digits": "7" * 300,
    "Chinese": "船又晚点了。" * 15,
    "Thai": "เรือมาช้าอีกแล้ว " * 8,
    "emoji": "🙂" * 300,
    "a call": '{"name": "tide", "arguments": {"port": "Oban"}}\n' * 8,
}
WORDS = "harbour anchor sailor rope keel mast gull cargo pier wave crew deck hull buoy dock".split()  # noqa: SIM905
DRAFT = " ".join(f"The {a} lies beside the {b}." for a, b in zip(WORDS, WORDS[3:], strict=False))
RIGHT = {
    "a times table": "".join(f"9 x {n} = {9 * n}\n" for n in range(1, 30)),
    "a ruled line": f"Tides\n{'=' * 120}\nHigh water is at noon.",
    "points": json.dumps([{"x": n * n % 97, "y": n**3 % 89} for n in range(30)], indent=2),
    "hexadecimal": "".join(f"float32,0x{n * 2654435761 % 2**32:08x},3\n" for n in range(1, 30)),
}


def structured(seed):
    generator = random.Random(seed)
    return {
        kind: structured_task(kind, random_records(WORDS, generator), generator)[1]
        for kind in TRAINED | HELD_OUT
    }
