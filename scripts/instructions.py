"""Print one split of the tasks that the authors of Self-Instruct wrote, as JSON lines.

    python scripts/instructions.py SPLIT seed_tasks.jsonl user_oriented_instructions.jsonl

The data is from Wang et al. (2023), under Apache 2.0. The split is ours: at random, and without
requests of over 1,000 characters.
"""

import json
import random
import sys
from pathlib import Path

SPLITS = {"valid": slice(0, 64), "test": slice(64, 164), "train": slice(164, None)}

split, *files = sys.argv[1:]
pairs = []
for task in (json.loads(line) for file in files for line in Path(file).read_bytes().splitlines()):
    instance = task["instances"][0]
    request = f"{task['instruction'].strip()}\n\n{instance['input'].strip()}".strip()
    if len(request) <= 1000:
        pairs.append({"user": request, "assistant": instance["output"].strip()})
random.Random(0).shuffle(pairs)
for pair in pairs[SPLITS[split]]:
    print(
        json.dumps({"messages": [{"role": role, "content": text} for role, text in pair.items()]})
    )
