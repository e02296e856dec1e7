"""Running fairseq's and our commands in this process, and building tiny models."""

import contextlib
import importlib
import io
import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from fairseq import checkpoint_utils, criterions, models, options
from fairseq.data import Dictionary, data_utils
from fairseq.logging import metrics

from fairseq_ext import cli
from fairseq_ext.compat.encoder_fast_path import is_copy

ROOT = Path(__file__).parent.parent
PLUGIN = ROOT / "fairseq_ext"
PAD = 1
EOS = 2
UNK = 3
SPLITS = ("train", "valid", "test")


def sizes(*sides, width=32):
    """The flags of a tiny encoder, decoder or both."""
    flags = []
    for side in sides:
        flags += [f"--{side}-layers", 1]
        flags += [f"--{side}-embed-dim", width]
        flags += [f"--{side}-ffn-embed-dim", 2 * width]
        flags += [f"--{side}-attention-heads", 2]
    return flags


LM = ["--task", "language_modeling", "--arch", "transformer_lm", *sizes("decoder")]
LM += ["--decoder-input-dim", 32, "--decoder-output-dim", 32, "--dropout", 0]
TEACHER = ["--task", "translation", "--arch", "transformer", *sizes("encoder", "decoder")]
TEACHER += ["--encoder-normalize-before", "--decoder-normalize-before", "--dropout", 0]
STUDENT = ["--task", "translation_distill", "--arch", "nat_fertility_small", "--dropout", 0]
STUDENT += ["--criterion", "nat_fertility_loss", *sizes("encoder", "decoder")]
STORED = "as stored in format 1"  # For `build`: its spare copies then bring no blank.
STORED_BLANK = "with a stored blank"  # For `build`, beside `STORED`: it then has one all the same.
ADAPTIVE = ["--adaptive-softmax-cutoff", "8,12", "--adaptive-softmax-factor", 2]


def ext(*arguments):
    """The standard output of a `fairseq-ext` command that must succeed."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main([str(a) for a in arguments]) == 0
    return output.getvalue()


def ext_error(*arguments):
    """The one-line message of a `fairseq-ext` command that must fail and print no result."""
    with (
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.redirect_stderr(io.StringIO()) as log,
    ):
        assert cli.main([str(a) for a in arguments]) == 1
    assert not output.getvalue()
    _, found, message = log.getvalue().partition("fairseq-ext: error: ")
    assert found and message.count("\n") == 1
    return message


def stock(command, *arguments, cpu=True):
    """The standard output of a stock command, such as `generate`."""
    module = importlib.import_module(f"fairseq_cli.{command}")
    argv = [command, *map(str, arguments), "--user-dir", str(PLUGIN)]
    if cpu:
        argv.append("--cpu")
    if command in ("generate", "eval_lm"):  # The loader's worker takes five seconds to stop.
        argv += ["--num-workers", "0"]
    with (
        mock.patch.object(sys, "argv", argv),
        contextlib.redirect_stdout(io.StringIO()) as output,
        torch.enable_grad(),
    ):
        module.cli_main()
    return output.getvalue()


def train_flags(data, out, updates):
    flags = [data, "--save-dir", out, "--max-update", updates, "--no-epoch-checkpoints"]
    flags += ["--optimizer", "adam", "--lr", 0.005, "--max-tokens", 600, "--num-workers", 0]
    return flags


def train(data, out, *flags, updates=2, cpu=True):
    """Run `fairseq-train`. The result has the last checkpoint, and the logged statistics by tag."""
    metrics.reset()
    vars(checkpoint_utils.save_checkpoint).pop("best", None)
    logs = {}

    def keep(_, stats, tag=None, step=None):
        logs.setdefault(tag, []).append(dict(stats))

    with mock.patch("fairseq.logging.progress_bar.JsonProgressBar.print", keep):
        stock("train", *train_flags(data, out, updates), "--log-format", "json", *flags, cpu=cpu)
    return SimpleNamespace(path=Path(out, "checkpoint_last.pt"), **logs)


def weights(path):
    """A checkpoint's weights, less fairseq 0.12.2's idle copies and uninitialised placeholder."""
    saved = torch.load(path, weights_only=True)["model"]
    return {
        name: value for name, value in saved.items() if not is_copy(name) and "._float_" not in name
    }


def used_parameters(model):
    """A model's parameters by name, less the idle copies that fairseq 0.12.2 keeps."""
    return {name: value for name, value in model.named_parameters() if not is_copy(name)}


def lines_of(output, kind="H"):
    """For each sentence of fairseq-generate's output, the fields of its lines of one kind."""
    found = {}
    for number, rest in re.findall(rf"^{kind}-(\d+)\t(.*)$", output, re.MULTILINE):
        found.setdefault(int(number), []).append(rest.split("\t"))
    return dict(sorted(found.items()))


def best_texts(output):
    return {number: lines[0][-1] for number, lines in lines_of(output).items()}


def ext_json(*arguments):
    return json.loads(ext(*arguments, "--json"))


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return path


def snapshot(folder):
    return {f.relative_to(folder): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def prepare(place, sources, targets, lang="de"):
    """The arguments that make `place/out` from these lines, which serve as all three splits."""
    write_lines(place / "t.en", sources)
    write_lines(place / f"t.{lang}", targets)
    splits = []
    for split in SPLITS:
        splits += [f"--{split}", place / "t"]
    return "prepare", "-s", "en", "-t", lang, *splits, "--out", place / "out"


def dictionary(size=16):
    symbols = Dictionary()
    for i in range(len(symbols), size):
        symbols.add_symbol(f"w{i}")
    return symbols


def build(*flags, seed=0, teacher=None):
    """An untrained model in training mode, and its criterion, from `fairseq-train` flags."""
    words = [str(flag) for flag in flags if flag not in (STORED, STORED_BLANK)]
    args = options.parse_args_and_arch(options.get_training_parser(), ["data", *words])
    if STORED in flags:
        args.nat_format = 1
    if STORED_BLANK in flags:
        args.nat_blank = True
    symbols = dictionary()
    task = SimpleNamespace(
        dictionary=symbols,
        source_dictionary=symbols,
        target_dictionary=symbols,
        supports_fertilities=True,
        teacher=teacher,
    )
    torch.manual_seed(seed)
    return models.build_model(args, task), criterions.build_criterion(args, task)


def use_blank_and_shortlist(student):
    """Make an untrained student write its blank often, and teach its shortlist, if it has those."""
    decoder = student.decoder
    if decoder.variant.blank:
        decoder.blank_penalty.fill_(-1.5)
    if decoder.variant.shortlist:
        with mock.patch("fairseq_ext.nat.student.shortlist._BLOCK", 4):
            decoder.shortlist.add(torch.tensor([5, 8, 9, 12, 13, 14, 15]))


def random_rows(lengths, seed=0, end=()):
    generator = torch.Generator().manual_seed(seed)
    rows = []
    for length in lengths:
        words = torch.randint(4, 16, (length,), generator=generator).tolist()
        rows.append([*words, *end])
    return rows


def padded(rows, left=False, value=PAD):
    return data_utils.collate_tokens([torch.tensor(row) for row in rows], value, left_pad=left)


def batch(targets, sources=None):
    """A language model's sample, or with `sources` a translation model's."""
    inputs = [[EOS, *row[:-1]] for row in targets]
    net_input = {
        "src_tokens": padded(sources, left=True) if sources else padded(inputs),
        "src_lengths": torch.tensor([len(row) for row in sources or inputs]),
    }
    if sources:
        net_input["prev_output_tokens"] = padded(inputs)
    return {
        "id": torch.arange(len(targets)),
        "net_input": net_input,
        "target": padded(targets),
        "ntokens": sum(map(len, targets)),
    }


def assert_same_loss(ours, theirs, inputs, tolerance=1e-4):
    """The two scalars agree, and so do their gradients."""
    inputs = [tensor for tensor in inputs if tensor.requires_grad]
    our_gradients = torch.autograd.grad(ours, inputs, materialize_grads=True)
    their_gradients = torch.autograd.grad(theirs, inputs, materialize_grads=True)
    assert any(gradient.abs().max() > 100 * tolerance for gradient in their_gradients)
    close = {"rtol": tolerance, "atol": tolerance, "check_dtype": False}
    torch.testing.assert_close(ours, theirs, **close)
    torch.testing.assert_close(our_gradients, their_gradients, **close)
