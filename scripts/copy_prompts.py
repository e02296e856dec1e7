"""Print requests to copy a text exactly, as JSON lines whose answers are those texts.

    python scripts/copy_prompts.py sentences|passages COUNT [FILE]

FILE has one sentence a line. Without it, the sentences are put together from model-written parts.
A passage says one sentence twice. Training never sees the wording of these requests.
"""

import itertools
import json
import random
import sys
from pathlib import Path

from fairseq_ext.files.text import find_text, read_lines

REQUEST = "Repeat this sentence exactly, word for word:\n{}"
FRAMES = (
    "On Monday {0}, and on Tuesday {0}.",
    "In the morning {0}, and in the evening {0}.",
    "In one photo {0}, and in the other photo {0}.",
)
WHO = ("A tall man in a green coat", "An old woman with a red umbrella", "A boy in a striped shirt")
WHO += ("A young doctor with short hair", "A girl with a heavy backpack")
WHAT = ("is reading a newspaper", "is eating an apple", "is waiting for a bus", "is feeding a dog")
WHERE = ("near the old bridge.", "outside a small bakery.", "at the edge of a park.")

kind, count, *file = sys.argv[1:]
if file:
    sentences = [line for line in read_lines(find_text(Path(file[0]))) if line]
else:
    sentences = [" ".join(parts) for parts in itertools.product(WHO, WHAT, WHERE)]
    random.Random(0).shuffle(sentences)
for sentence, frame in zip(sentences[: int(count)], itertools.cycle(FRAMES)):
    clause = sentence[0].lower() + sentence[1:].rstrip(". ")
    text = frame.format(clause) if kind == "passages" else sentence
    print(json.dumps({"prompt": REQUEST.format(text), "completion": text}))
