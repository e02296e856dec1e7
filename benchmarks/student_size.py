"""The size, memory and speed of students whose teachers have the shapes of real translators.

The weights are random and the subwords made up, so this tells nothing of quality. The student has
the flags that `make-student` gives it. So that it writes as much as a trained one, each token has
one copy and half a spare, and its n-grams and shortlist come from the given pairs.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path

import sentencepiece
import torch
import transformers
from harness import report

from fairseq_ext.checkpoints.averaging import write_checkpoint
from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.cli import run_command
from fairseq_ext.data.subwords import train_sentencepiece
from fairseq_ext.files.text import read_lines

SHAPES = {  # Symbols, width, layers a side, heads and feed-forward units.
    "OPUS-MT": (58_101, 512, 6, 8, 2048),
    "NLLB-600M": (256_206, 1024, 12, 16, 4096),
    "tiny": (40_000, 16, 1, 2, 16),
}
TRANSLATE = """
import re, sys, time, fairseq_ext
translator = fairseq_ext.Translator(sys.argv[1])
lines = open(sys.argv[2], encoding="utf-8").read().splitlines()[:50]
for _ in range(2):
    start = time.perf_counter()
    for line in lines:
        translator._search.translate([translator._tokenizer.encode(translator._tokenizer.cut(line))])
seconds = (time.perf_counter() - start) / len(lines)
print(seconds, re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0])
"""

arguments = argparse.ArgumentParser(description=__doc__)
arguments.add_argument("source", type=Path)
arguments.add_argument("target", type=Path)
arguments.add_argument("--lines", type=int, default=30_000)
arguments.add_argument("--shapes", nargs="+", choices=SHAPES, default=["OPUS-MT", "NLLB-600M"])
args = arguments.parse_args()


def ext(*words: object) -> None:
    run_command(list(map(str, words)))


def save_model(name: str, pieces: Path, out: Path) -> None:
    """NLLB has the architecture of M2M100, whose tokenizer takes any list of symbols."""
    size, width, layers, heads, units = SHAPES[name]
    model = sentencepiece.SentencePieceProcessor(str(pieces))
    own = [model.id_to_piece(i) for i in range(3, len(model))]
    is_marian = name != "NLLB-600M"
    vocabulary = out.with_suffix(".json")
    symbols = ["<s>", "<pad>", "</s>", "<unk>", *own]
    symbols += [f"ж{i}" for i in range(len(symbols), size - (0 if is_marian else 100))]
    vocabulary.write_text(json.dumps({symbol: i for i, symbol in enumerate(symbols)}))
    shape = {"vocab_size": size, "d_model": width, "pad_token_id": 1, "eos_token_id": 2}
    for side in "encoder", "decoder":
        shape |= {f"{side}_layers": layers, f"{side}_attention_heads": heads}
        shape[f"{side}_ffn_dim"] = units
    if is_marian:
        tokenizer = transformers.MarianTokenizer(str(pieces), str(pieces), str(vocabulary))
        shape |= {"activation_function": "swish", "max_position_embeddings": 512}
        config = transformers.MarianConfig(**shape, decoder_start_token_id=1, scale_embedding=True)
    else:
        tokenizer = transformers.M2M100Tokenizer(str(vocabulary), str(pieces))
        config = transformers.M2M100Config(**shape)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(out)
    tokenizer.save_pretrained(out)


def parameters(path: Path) -> float:
    weights = {w.data_ptr(): w for w in Checkpoint(path).weights.values() if w.is_floating_point()}
    return sum(weight.numel() for weight in weights.values()) / 1e6


def untrained_student(data: Path, out: Path) -> None:
    teacher = data / "model.pt"
    shape = subprocess.check_output(["fairseq-ext", "model-flags", teacher, "--student"], text=True)
    flags = "--task translation_distill --criterion nat_fertility_loss --cpu --optimizer sgd --lr 0"
    flags += " --max-update 1 --batch-size 1 --disable-validation --no-epoch-checkpoints"
    plugin = subprocess.check_output(["fairseq-ext", "path"], text=True).strip()
    places = [data, "--user-dir", plugin, "--save-dir", out.parent / "run"]
    subprocess.run(["fairseq-train", *places, *f"{shape} {flags}".split()], check=True, stdout=2)
    checkpoint = Checkpoint(out.parent / "run" / "checkpoint_last.pt")
    checkpoint.weights["fertility_predictor.bias"][1] = 100
    write_checkpoint(checkpoint, out)


def measure(name: str, text: Path, place: Path) -> dict[str, object]:
    save_model(name, text / "pieces", place / "hub")
    ext("import-hf", place / "hub", "-s", "en", "-t", "fr", "--out", place / "teacher")
    teacher = place / "teacher/model.pt"
    data = place / "trimmed"
    student = place / "student.pt"
    ext("prepare", "--teacher", teacher, "--train", text / "t", "--distilled", "--out", place / "d")
    ext("trim", place / "d", "--teacher", teacher, "--out", data)
    ext("align", data)
    untrained_student(data, student)
    row: dict[str, object] = {"shape": name}
    row |= {"teacher, M": parameters(teacher), "student, M": parameters(student)}
    for label, flags in ("", []), (" with teacher", ["--teacher", data / "model.pt"]):
        out = place / f"export{label}"
        ext("export", data, "--path", student, *flags, "--precision", "int8", "--out", out)
        row[f"export{label}, MB"] = sum(file.stat().st_size for file in out.iterdir()) / 2**20
    command = [sys.executable, "-c", TRANSLATE, place / "export", text / "t.en"]
    seconds, kilobytes = map(float, subprocess.check_output(command).split())
    return row | {"memory, MB": kilobytes / 1024, "ms, one sentence": 1000 * seconds}


torch.manual_seed(0)
with tempfile.TemporaryDirectory() as scratch:
    text = Path(scratch)
    table = []
    sides = [[*islice(read_lines(file), args.lines)] for file in (args.source, args.target)]
    for lang, lines in zip(("en", "fr"), sides, strict=True):
        (text / f"t.{lang}").write_text("".join(f"{line}\n" for line in lines), "utf-8")
    (text / "pieces").write_bytes(train_sentencepiece(sides[0] + sides[1], 20_000))
    for name in args.shapes:
        with tempfile.TemporaryDirectory() as place:
            table.append(measure(name, text, Path(place)))
report(table)
