"""Print one split of the tasks that the authors of Self-Instruct wrote, as JSON lines.

    python scripts/instructions.py SPLIT seed_tasks.jsonl user_oriented_instructions.jsonl

The data is from Wang et al. (2023), under Apache 2.0. The split is ours: at random, and without
requests of over 1,000 characters.
"""

import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path

SPLITS = {"valid": slice(0, 64), "test": slice(64, 164), "train": slice(164, None)}
LONGEST_REQUEST = 1000


def read_conversations(file: Path) -> Iterator[dict[str, object]]:
    """Yield the first instance of each task as a request with its answer, unless it is too long."""
    for line in file.read_bytes().splitlines():
        task = json.loads(line)
        instance = task["instances"][0]
        request = f"{task['instruction'].strip()}\n\n{instance['input'].strip()}".strip()
        if len(request) > LONGEST_REQUEST:
            continue
        messages = [
            {"role": "user", "content": request},
            {"role": "assistant", "content": instance["output"].strip()},
        ]
        yield {"messages": messages}


def main() -> None:
    split, *files = sys.argv[1:]
    conversations = []
    for file in files:
        conversations += read_conversations(Path(file))
    random.Random(0).shuffle(conversations)
    for conversation in conversations[SPLITS[split]]:
        print(json.dumps(conversation))


if __name__ == "__main__":
    main()
