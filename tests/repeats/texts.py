"""Model-written texts that loop, and others that repeat themselves rightly."""

import calendar
import itertools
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


def clock(seconds, mark=","):
    """A time as subtitles give it."""
    minutes, rest = divmod(seconds, 60)
    return f"00:{int(minutes):02}:{rest:06.3f}".replace(".", mark)


def cues(form, lines):
    """A transcript with uneven times. The form is given a cue's number, start, end and line."""
    generator = random.Random(0)
    start = 0.0
    written = []
    for number, line in enumerate(lines, 1):
        end = start + generator.uniform(0.8, 6)
        written.append(form(number, start, end, line))
        start = end + generator.uniform(0, 0.5)
    return "".join(written)


def grid(rows, between=" ", before="", after=""):
    return "".join(before + between.join(map(str, row)) + after + "\n" for row in rows)


def identity(size):
    return [[int(row == column) for column in range(size)] for row in range(size)]


def combinations(values, columns):
    return list(itertools.product(values, repeat=columns))


TRANSCRIPTS = {
    "SubRip": lambda n, a, b, line: f"{n}\n{clock(a)} --> {clock(b)}\n{line}\n\n",
    "WebVTT": lambda n, a, b, line: f"{clock(a, '.')[3:]} --> {clock(b, '.')[3:]}\n{line}\n\n",
    "brackets": lambda n, a, b, line: f"[{clock(a, '.')} --> {clock(b, '.')}]   {line}\n",
    "seconds": lambda n, a, b, line: f"[{a:.2f}s -> {b:.2f}s] {line}\n",
    "lyrics": lambda n, a, b, line: f"[{clock(a, '.')[3:-1]}]{line}\n",
    "minutes": lambda n, a, b, line: f"({clock(a)[3:8]}) Skipper: {line}\n",
    "a bold range": lambda n, a, b, line: f"- **{clock(a)[:8]} - {clock(b)[:8]}** {line}\n",
    "a log": lambda n, a, b, line: f"2031-05-06 {clock(a)} INFO {line}\n",
}
ENDLESS = {
    "spaces": '{"port":' + " " * 3000,
    "tabs": "\t" * 3000,
    "blank lines with spaces": "  \r\n" * 800,
    "no-break spaces": "\xa0" * 3000,
    "dots": "Loading" + "." * 3000,
    "dashes in code": "```\n# " + "-" * 3000,
    "underscores": "name = " + "_" * 3000,
    "a drawn line": "─" * 3000,
    "two signs": "/*" * 1500,
    "Hangul": "ㅋ" * 300,
    "Hangul in JSON": '{"text": "' + "하" * 300,
    "Cyrillic": "Н" + "у" * 300,
    "Arabic": "ه" * 300,
    "a syllable": "Ha" + "ha" * 150,
    "a word without spaces": "нет" * 100,
    "emoji in JSON": '{"mood": "' + "🙂" * 300,
    "a row": "| Port | Open |\n|---|---|\n" + "| Oban | yes |\n" * 40,
    "a numbered row": grid([(n, "Oban", "yes") for n in range(40)], " | ", "| ", " |"),
    "a row of zeros": grid([(0, 0, 0, 0)] * 100, ", ", "[", "],"),
    "an empty row": "|  |  |  |\n" * 200,
    "zeros": "[" + "0, " * 300,
} | {
    f"one line in {name}": cues(form, ["Thanks for watching."] * 40)
    for name, form in TRANSCRIPTS.items()
}
_SQUARES = [[" "] * 8] * 4
GRIDS = {
    "a truth table": grid(combinations("01", 5), " | ", "| ", " |"),
    "a truth table in letters": grid(combinations("TF", 5)),
    "a truth table in words": grid(combinations(["wahr", "falsch"], 5), " | ", "| ", " |"),
    "a truth table in CSV": grid(combinations(["yes", "no"], 5), ","),
    "a truth table in LaTeX": grid(combinations("01", 4), " & ", after=r" \\ \hline"),
    "a plan of trials": grid(combinations(["low", "mid", "high"], 4), "\t"),
    "counting in threes": grid(combinations("012", 3), ", ", "(", ")"),
    "an identity matrix": grid(identity(12), ", ", "    [", "],"),
    "a wide identity matrix": grid(identity(40), ", "),
    "a matrix on one line": json.dumps(identity(9)),
    "a matrix with a number a line": json.dumps(identity(9), indent=2),
    "a matrix of zeros": grid([[0] * 8] * 8, ", ", "[", "],"),
    "a month": grid(calendar.monthcalendar(2031, 3), " | ", "| ", " |"),
    "a year": "".join(calendar.month(2031, month) for month in range(1, 13)),
    "a chart to 100": grid([range(n, n + 10) for n in range(1, 100, 10)], " | ", "| ", " |"),
    "a board": grid(_SQUARES * 2, " | ", "+---" * 8 + "+\n| ", " |"),
    "a timetable": "".join(f"{6 + n * 23 // 60:02}:{n * 23 % 60:02} to Oban\n" for n in range(40)),
    "lap times": cues(lambda n, a, b, line: f"{clock(a, '.')}\n", range(40)),
    "long rulers": f"{'=' * 200}\nTides\n{'─' * 200}\n{'-=' * 40}\nHigh water is at noon.",
    "deep indentation": "".join(f"{' ' * 8 * n}<{word}>\n" for n, word in enumerate(WORDS)),
    "deep YAML": "".join(f"{' ' * 24}- {word}\n" for word in WORDS),
    "contents": "".join(f"{word} {'.' * 70} {n * n}\n" for n, word in enumerate(WORDS)),
}
