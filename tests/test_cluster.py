"""The recipes on mock cards and under a mock of SLURM, and by chosen stages."""

import json
import runpy
import shlex
import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from fairseq.dataclass.configs import DistributedTrainingConfig
from fairseq.distributed.utils import infer_init_method

from fairseq_ext.data.folder import DISTILLED, PreparedFolder
from scripts import spread
from tests.support import PLUGIN, ROOT, TEACHER, train, write_lines

pytestmark = pytest.mark.slow

SCRIPTS = ROOT / "scripts"
# It stands for each fairseq command, and notes its words and what it sees of the cluster.
RECORDER = f"""#!{sys.executable} -S
import json, os, sys
words = [os.path.basename(sys.argv[0]), *sys.argv[1:]]
if words == ["fairseq-ext", "path"]:
    print({str(PLUGIN)!r})
    sys.exit()
seen = {{name: value for name, value in os.environ.items() if name.startswith(("SLURM", "CUDA"))}}
with open(os.environ["CALLS"], "a") as calls:
    calls.write(json.dumps({{"words": words, "variables": seen}}) + "\\n")
sys.exit(" ".join(words).endswith(os.environ.get("FAIL", "never")))
"""
PYTHON = f"""#!/bin/bash
case "$1" in
    */find_cards.py) echo "$MOCK_CARDS" ;;
    */best_student.py) echo "$2" ;;
    *) PYTHONPATH={shlex.quote(str(ROOT))} exec {shlex.quote(sys.executable)} -S "$@" ;;
esac
"""
# It starts the tasks one after the other, and leaves the job's own variables as they are.
SRUN = """#!/bin/bash
while [[ "$1" == --* ]]; do
    case "$1" in
        --ntasks=*) tasks=${1#*=} ;;
        --ntasks-per-node=*) per_node=${1#*=} ;;
    esac
    shift
done
for ((task = 0; task < tasks; task++)); do
    SLURM_PROCID=$task SLURM_LOCALID=$((task % per_node)) "$@" || exit
done
"""
MOCKS = {
    "fairseq-ext": RECORDER,
    "fairseq-train": RECORDER,
    "fairseq-preprocess": RECORDER,
    "python": PYTHON,
    "srun": SRUN,
    "scontrol": "#!/bin/bash\necho 127.0.0.1",
    "nvidia-smi": "#!/bin/bash",
}


def job(nodes, cards):
    """The variables of a SLURM job."""
    return {
        "SLURM_JOB_NODELIST": "nodes",
        "SLURM_JOB_NUM_NODES": nodes,
        "SLURM_NNODES": nodes,
        "SLURM_NTASKS_PER_NODE": cards,
    }


@pytest.fixture
def mocked(shell, tmp_path):
    """Run a recipe as `scripts/slurm.sh` does, and return the commands that it started."""
    for name, content in MOCKS.items():
        write_lines(tmp_path / "mocks" / name, [content]).chmod(0o755)
    for split in ("train", "valid", "test"):
        for name in (f"{split}.en", f"{split}.de", f"wiki.{split}.tokens"):
            write_lines(tmp_path / "text" / name, ["a"])

    def run(name, cards="0 fp32", **variables):
        calls = write_lines(tmp_path / "calls", [])
        command = shlex.join([str(SCRIPTS / "slurm.sh"), str(SCRIPTS / f"{name}.sh"), "text"])
        script = f'PATH="$PWD/mocks:$PATH" {command}'
        shell(script, tmp_path, OUT=tmp_path, CALLS=calls, MOCK_CARDS=cards, **variables)
        return [SimpleNamespace(**json.loads(line)) for line in calls.read_text().splitlines()]

    return run


def value(call, flag):
    """The last value of a flag, which is the one that counts, or None."""
    word_after = dict(pairwise(call.words))
    return word_after.get(flag)


def stage_of(call):
    """The folder of a training, or else the name of the command."""
    if call.words[0] == "fairseq-train":
        return value(call, "--save-dir").rpartition("/")[2]
    if call.words[0] == "fairseq-ext":
        return call.words[1]
    return call.words[0]


def of_stage(calls, name):
    return [call for call in calls if stage_of(call) == name]


def stages(calls):
    return " ".join(map(stage_of, calls))


@pytest.mark.parametrize(
    ("cards", "flags", "ranks", "batches"),
    [
        ("0 fp32", "", "1", "24"),
        ("5 bf16", "", "4", "6"),
        ("8 bf16", "", "8", "3"),
        ("8 bf16", "--distributed-world-size 2", "2", "12"),
        ("8 bf16", "--update-freq 48", "8", "6"),
    ],
)
def test_wikitext103_keeps_its_batch_on_any_number_of_cards(mocked, cards, flags, ranks, batches):
    _, call = mocked("wikitext103", cards, STAGES="prepare token", TOKEN_FLAGS=flags)
    assert value(call, "--distributed-world-size") == ranks
    assert value(call, "--update-freq") == batches
    assert "--share-batches" not in call.words


def test_wmt14_takes_all_the_cards_of_a_node(mocked):
    calls = mocked("wmt14", "4 bf16", CUDA_VISIBLE_DEVICES="4,5,6,7")
    for name, tokens in (("teacher", "3072"), ("student", "2048")):
        (call,) = of_stage(calls, name)
        assert value(call, "--distributed-world-size") == "4"
        assert value(call, "--max-tokens") == tokens
        assert value(call, "--update-freq") is None
        assert {"--share-batches", "--bf16"} <= set(call.words)

    *shards, joining = of_stage(calls, "distill")
    cards = {value(call, "--shard-id"): call.variables["CUDA_VISIBLE_DEVICES"] for call in shards}
    assert cards == {"0": "4", "1": "5", "2": "6", "3": "7"}
    assert all(value(call, "--num-shards") == "4" and "--bf16" in call.words for call in shards)
    assert value(joining, "--num-shards") is None
    assert stages(mocked("wmt14")) == "evaluate-mt"  # What has finished stands on any hardware.


@pytest.mark.parametrize(
    ("cards", "variables", "expected"),
    [
        ("0 fp32", {"PRECISION": "bf16"}, set()),
        ("1 fp16", {}, {"--fp16"}),
        ("1 bf16", {"PRECISION": "fp32"}, set()),
        ("1 bf16", {"TRAIN_FLAGS": "--amp"}, {"--amp"}),
        ("2 bf16", {"TRAIN_FLAGS": "--cpu"}, set()),
    ],
)
def test_the_precision_is_that_of_the_cards_unless_one_is_named(mocked, cards, variables, expected):
    _, call = mocked("wmt14", cards, STAGES="prepare teacher", **variables)
    assert {"--fp16", "--bf16", "--amp"}.intersection(call.words) == expected
    assert value(call, "--distributed-world-size") == "1"


@pytest.mark.parametrize(
    ("majors", "expected"), [([], "0 fp32"), ([9, 8], "2 bf16"), ([8, 7], "2 fp16")]
)
def test_the_oldest_card_decides_the_precision(monkeypatch, capsys, majors, expected):
    monkeypatch.setattr("fairseq_ext.checkpoints.placement.has_usable_gpu", lambda: bool(majors))
    monkeypatch.setattr("torch.cuda.device_count", lambda: len(majors))
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda card: (majors[card], 0))
    runpy.run_path(str(SCRIPTS / "find_cards.py"))
    assert capsys.readouterr().out == f"{expected}\n"


@pytest.mark.parametrize(("first", "then"), [("fp32", "bf16"), ("bf16", "fp32"), ("fp16", "bf16")])
def test_a_stopped_training_goes_on_where_the_precision_is_another(prepared, tmp_path, first, then):
    flags = [*TEACHER, "--disable-validation", "--fp16-init-scale", 1]
    for updates, precision in enumerate((first, then), start=1):
        stopped = spread.read_flags(["--save-dir", str(tmp_path)])
        chosen = spread.precision_flags(precision, stopped)
        run = train(prepared, tmp_path, *flags, *chosen, updates=updates)
    optimizer = torch.load(run.path, weights_only=True)["last_optimizer_state"]
    assert optimizer["state"][0]["step"] == 2


@pytest.mark.parametrize(
    ("recipe", "stage", "ranks", "per_node"),
    [("wikitext103", "token", 24, 8), ("wmt14", "teacher", 12, 6)],
)
def test_fairseq_finds_its_ranks_in_a_job_of_three_nodes(
    mocked, monkeypatch, tmp_path, recipe, stage, ranks, per_node
):
    calls = mocked(recipe, "8 bf16", STAGES=f"prepare {stage}", **job(3, 8))
    monkeypatch.setenv("PATH", str(tmp_path / "mocks"))
    monkeypatch.setattr("torch.cuda.set_device", lambda _: None)
    places = []
    addresses = set()
    for call in of_stage(calls, stage):
        for name, content in call.variables.items():
            monkeypatch.setenv(name, content)
        cfg = DistributedTrainingConfig(
            distributed_world_size=int(value(call, "--distributed-world-size")),
            distributed_port=int(value(call, "--distributed-port")),
            tpu=False,
        )
        infer_init_method(cfg)
        assert cfg.distributed_no_spawn and cfg.distributed_world_size == ranks
        places.append((cfg.distributed_rank, cfg.device_id))
        addresses.add(cfg.distributed_init_method)
    assert places == [(rank, rank % per_node) for rank in range(ranks)]
    assert len(addresses) == 1


def test_each_card_of_a_job_distils_a_shard(mocked):
    mocked("wmt14", STAGES="prepare teacher")
    *shards, _ = mocked(
        "wmt14", "2 fp16", STAGES="distill", CUDA_VISIBLE_DEVICES="0,1", **job(2, 2)
    )
    assert [value(call, "--shard-id") for call in shards] == ["0", "1", "2", "3"]
    assert [call.variables["CUDA_VISIBLE_DEVICES"] for call in shards] == ["0", "1", "0", "1"]
    assert all(value(call, "--num-shards") == "4" and "--fp16" in call.words for call in shards)


def test_a_shard_that_fails_leaves_the_stage_to_be_done(mocked):
    with pytest.raises(AssertionError):
        mocked("wmt14", "2 bf16", CUDA_VISIBLE_DEVICES="0,1", FAIL="--shard-id 1")
    assert stages(mocked("wmt14")) == "distill align student export evaluate-mt"


def test_shards_give_the_targets_of_one_process(shell, folder, teacher, aligned, tmp_path):
    program = [
        "import sys",
        "from fairseq_ext import cli",
        "from fairseq_ext.nat.teacher import distillation",
        "distillation.CHUNK = 200",
        "sys.exit(cli.main(sys.argv[1:]))",
    ]
    write_lines(tmp_path / "small_chunks.py", program)
    stand_in = ["#!/bin/sh", 'exec python small_chunks.py "$@"']
    write_lines(tmp_path / "mocks" / "fairseq-ext", stand_in).chmod(0o755)
    (tmp_path / "teacher.pt").symlink_to(teacher)
    script = f"""
        source {shlex.quote(str(SCRIPTS))}/lib/recipe.sh run
        CARDS=2 PRECISION=fp32 PATH="$PWD/mocks:$PATH"
        stage distill fairseq-ext distill "$FOLDER" --teacher teacher.pt 2>&1
    """
    log = shell(script, tmp_path, OUT=tmp_path, FOLDER=folder, CUDA_VISIBLE_DEVICES="-1,-1")
    assert "already holds these translations" in log  # The shards left the last call nothing.
    sharded, whole = (
        PreparedFolder(path).targets("train", DISTILLED) for path in (folder, aligned)
    )
    assert [row.tolist() for row in sharded] == [row.tolist() for row in whole]


def test_only_the_chosen_stages_run_and_only_after_those_that_they_need(mocked):
    with pytest.raises(AssertionError, match="names studnet, but this recipe has only: prepare "):
        mocked("wmt14", STAGES="studnet")
    with pytest.raises(AssertionError, match=r"distill needs these to finish first.*: teacher\n"):
        mocked("wmt14", STAGES="prepare distill")
    assert stages(mocked("wmt14", STAGES="teacher prepare")) == "prepare teacher"
    assert stages(mocked("wmt14", STAGES="distill align")) == "distill align"
    assert stages(mocked("wmt14", STAGES="teacher", TEACHER_FLAGS="--seed 2")) == "teacher"
    with pytest.raises(AssertionError, match=r"student needs these to finish first.*: distill\n"):
        mocked("wmt14", STAGES="student")
    assert stages(mocked("wmt14", STAGES="distill align student")) == "distill align student"


def test_a_stages_flags_reach_it_alone_and_redo_what_builds_on_it(mocked):
    flags = {"TRAIN_FLAGS": "--seed 2", "DISTILL_FLAGS": "--beam 7", "TABLE_FLAGS": "--show 9"}
    calls = mocked("wmt14", **flags)
    assert stages(call for call in calls if value(call, "--seed") == "2") == "teacher student"
    assert stages(call for call in calls if value(call, "--beam") == "7") == "distill"
    assert stages(call for call in calls if value(call, "--show") == "9") == "evaluate-mt"

    calls = mocked("wmt14", STUDENT_FLAGS="--seed 3", **flags)
    assert stages(calls) == "student export evaluate-mt"
    assert value(calls[0], "--seed") == "3"


def test_a_distillation_that_fails_leaves_the_finished_one_standing(mocked):
    mocked("wmt14")
    with pytest.raises(AssertionError):
        mocked("wmt14", DISTILL_FLAGS="--bean 7", FAIL="--bean 7")
    assert stages(mocked("wmt14")) == "evaluate-mt"


def test_a_switch_that_is_0_is_off(mocked):
    (call,) = mocked("wmt14", STAGES="prepare", PAPER=0, SMOKE=0)
    assert value(call, "--out").endswith("/wmt14-en-de")


def test_the_papers_student_takes_the_teacher_of_a_plain_run(mocked):
    mocked("wmt14", STAGES="prepare teacher")
    calls = mocked("wmt14", PAPER=1, STAGES="prepare distill align student tuned")
    assert stages(calls) == "prepare distill align student tuned"
    assert value(calls[-1], "--teacher").endswith("/wmt14-en-de/teacher/checkpoint_best.pt")
