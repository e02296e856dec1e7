"""What a user stores, and what then comes of it, through the public interfaces alone.

Run with a release first on PYTHONPATH, `stored.py FOLDER TEXT GPT2` stores things in FOLDER, and
notes in `observed.json` what that release makes of them. Today's code must make the same of them.
"""

import io
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import fairseq_ext
from tests.shell import warm_up
from tests.support import STUDENT, TEACHER, ext, ext_json, lines_of, stock, train

NOISE = ["--dropout", 0.1, "--attention-dropout", 0.1, "--activation-dropout", 0.1]
ADDITIONS = ["--teacher-init", "all", "--nat-rich-inputs", "--nat-glancing", 0.5]
ADDITIONS += ["--nat-spare-copies", 0.5, "--nat-repeat-alpha", 0.5, "--nat-no-self-mask"]
UNIFORM = ["--arch", "nat_fertility_iwslt", "--nat-uniform-copy", "--nat-no-positional-attention"]
UNIFORM += ["--encoder-learned-pos", "--layernorm-embedding", "--activation-fn", "gelu"]
STUDENTS = {"paper": [], "additions": ADDITIONS, "uniform": UNIFORM}
QUIET = ["--disable-validation", "--save-interval", 1000]
# That release scored continuations with dropout, which was a fault.
STILL = ["--dropout", 0, "--attention-dropout", 0]
SEQ = ["--criterion", "unlikelihood_seq", "--ul-prefix-length", 5, "--ul-continuation-length", 20]
CURE = ["--ul-seq-rate", 1, "--ul-joint", "--ul-candidates", "completion", "--ul-pairwise"]
DECODINGS = {
    "argmax": [],
    "running": ["--fertility-decoding", "running", "--nat-extra-copies", 0.2, "--unkpen", 1],
    "average": ["--fertility-decoding", "average", "--nat-remove-repeats", "--lenpen", 0.5],
    "samples": ["--npd-samples", 6, "--npd-temperature", 1.5, "--seed", 3, "--nbest", 3],
    "k best": ["--npd-samples", 6, "--npd-k-best", "--nbest", 3],
}


def _teacher(folder):
    return ["--teacher", folder / "teacher" / "checkpoint_last.pt"]


def _student(folder, name):
    return [*STUDENT, *_teacher(folder), *STUDENTS[name], *QUIET]


def store(folder, text, gpt2):
    data = folder / "data"
    splits = [x for split in ("train", "valid", "test") for x in (f"--{split}", text / split)]
    ext("prepare", "-s", "en", "-t", "xx", *splits, "--out", data, "--vocab-size", 300)
    train(data, folder / "teacher", *TEACHER, "--share-all-embeddings", *QUIET, updates=100)
    ext("distill", data, *_teacher(folder), "--cpu")
    for targets in ("distilled", "references"):
        ext("align", data, "--aligner", "builtin", "--targets", targets)
    for name in STUDENTS:  # 40 updates end within an epoch.
        train(data, folder / name, *_student(folder, name), *NOISE, updates=40)
    splits = [x for s in ("train", "valid", "test") for x in (f"--{s}", text / "test.txt")]
    ext("import-hf", gpt2, "--out", folder / "gpt2", *splits)


def _losses(data, out, *flags, updates=4):
    """What each update logs, less its times."""
    logs = []

    def keep(_, stats, tag=None, step=None):
        timed = ("wps", "ups", "wall", "train_wall", "gb_free")
        logs.append({k: float(v) for k, v in stats.items() if k not in timed and v is not None})

    with mock.patch("fairseq.logging.progress_bar.JsonProgressBar.log", keep):
        train(data, out, *flags, "--log-interval", 1, updates=updates)
    assert len(logs) == 4
    return logs


def trained(folder, scratch):
    """The logs of a few updates under each criterion, by run."""
    data, gpt2, start = folder / "data", folder / "gpt2", folder / "gpt2" / "model.pt"
    lm = ["--task", "language_modeling", *ext("model-flags", start).split(), *QUIET]
    lm += ["--finetune-from-model", start, "--tokens-per-sample", 60, "--lr", 1e-3]
    tune = ["--criterion", "nat_finetune", "--lr", 1e-3]
    tune += ["--finetune-from-model", folder / "additions" / "checkpoint_last.pt"]
    additions = [*_student(folder, "additions"), *NOISE, "--nat-spare-copies", 0]
    runs = {
        "token": [gpt2, *lm, "--criterion", "unlikelihood_token"],
        "sequence": [gpt2, *lm, *STILL, *SEQ, "--ul-ngram", 2],
        "detours": [gpt2, *lm, *STILL, *SEQ, *CURE, "--ul-ngram", 2, "--ul-kl-weight", 1],
        "fertility": [data, *additions],
        "references": [data, *_student(folder, "paper"), "--train-targets", "references"],
        "stock options": [
            *(data, *_student(folder, "paper"), *NOISE, "--encoder-layers", 2),
            *("--quant-noise-pq", 0.1, "--encoder-layerdrop", 0.3, "--checkpoint-activations"),
        ],
        "fine-tuning": [data, *additions, *tune],
    }
    logs = {name: _losses(first, scratch / name, *rest) for name, (first, *rest) in runs.items()}
    for name in STUDENTS:
        out = shutil.copytree(folder / name, scratch / f"resumed {name}")
        logs[out.name] = _losses(data, out, *_student(folder, name), *NOISE, updates=44)
    return logs


def decoded(folder):
    """By student and decoding: each hypothesis's text, alignment and score."""
    found = {}
    for name in STUDENTS:
        model = [folder / "data", "--path", folder / name / "checkpoint_last.pt", *_teacher(folder)]
        for decoding, flags in DECODINGS.items():
            output = stock("generate", *model, *STUDENT[:2], *flags, "--print-alignment")
            lines = [line for sentence in lines_of(output).values() for line in sentence]
            found[f"{name}, {decoding}"] = {
                "texts": [words for _, words in lines],
                "alignments": list(lines_of(output, "A").values()),
                "scores": [float(score) for score, _ in lines],
            }
    return found


def printed(folder):
    """What the plugin's own commands and `Translator` give."""
    data, gpt2 = folder / "data", folder / "gpt2"
    source, path = data / "references" / "test.en", folder / "additions" / "checkpoint_last.pt"
    model, lines = [data, "--path", path, "--cpu"], source.read_text().splitlines()
    npd = [*_teacher(folder), "--npd-samples", 4]
    table = ext_json("evaluate-mt", *model, *npd)["rows"]
    searches = ["--search", "greedy", "--search", "beam:3", "--search", "top-k:3"]
    small = ["--prefixes", 3, "--blocks", 2, "--continuation-length", 12, "--cpu"]
    rows = ext_json("evaluate-lm", gpt2, "--path", gpt2 / "model.pt", *searches, *small)["rows"]
    with mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(source.read_bytes()))):
        translations = ext("translate", *model, *npd)
    return {
        "translate": translations,
        "onnx": ext("translate", *model, "--input", source, "--nat-onnx", "float32"),
        "Translator": fairseq_ext.Translator(data, path, unkpen=2.0).translate(lines),
        "explain": ext("explain", *model, *npd, "--text", lines[0]).split("\n\n")[0],
        "evaluate-mt": [[row["system"], row["bleu"], row["translations"]] for row in table],
        "evaluate-lm": [row["continuations"] for row in rows],
        "model-flags": [ext("model-flags", given) for given in (path, gpt2 / "model.pt")],
    }


if __name__ == "__main__":
    folder, text, gpt2 = map(Path, sys.argv[1:])
    warm_up()
    store(folder, text, gpt2)
    observed = {
        "code": fairseq_ext.__file__,
        "trained": trained(folder, folder / "scratch"),
        "decoded": decoded(folder),
        "printed": printed(folder),
    }
    (folder / "observed.json").write_text(json.dumps(observed))
