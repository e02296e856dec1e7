"""The recipes' way into the stage runner. The function `runner` in lib/recipe.sh gives the flags.

    stage.py FLAG... ACTION [STAGE...] [-- COMMAND...]

check-choice STAGE...     stop unless these stages can be run
run STAGE -- COMMAND      run the command under the stage's locks, unless it is done
outdated STAGE -- COMMAND print the stage's name if its inputs have changed since it finished
locks STAGE               print its locks as the shell's `lock` takes them, one a line
check-needs STAGE         stop unless all that it needs has finished
"""

import locale
import signal
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from types import FrameType

from fairseq_ext.errors import InputError
from fairseq_ext.workflows.marks import MarkedStage, Places, announce
from fairseq_ext.workflows.plan import Plan
from fairseq_ext.workflows.stages import run_stage

LAUNCHER = Path(__file__).parent / "lib" / "launch.sh"
SIGNAL_STATUS = 128
"""A shell gives a process that a signal has ended this status, plus the signal's number."""


def parse_arguments(words: list[str]) -> Namespace:
    command = []
    if "--" in words:
        end_of_flags = words.index("--")
        command = words[end_of_flags + 1 :]
        words = words[:end_of_flags]

    parser = ArgumentParser(description=__doc__)
    for place in Places._fields:
        parser.add_argument(f"--{place}", required=True, metavar="FOLDER")
    parser.add_argument("--plan", action="append", default=[], metavar="STAGE[:NEEDS]")
    parser.add_argument("--elsewhere", action="append", default=[], metavar="STAGE=FOLDER")
    parser.add_argument("--data-stage", action="append", default=[], metavar="STAGE")
    parser.add_argument("--outdated", action="append", default=[], metavar="STAGE")
    parser.add_argument("action", choices=ACTIONS)
    parser.add_argument("stages", nargs="*")
    parser.set_defaults(command=command)
    return parser.parse_args(words)


def build_plan(args: Namespace) -> Plan:
    other_folders = dict(entry.split("=", 1) for entry in args.elsewhere)
    return Plan(args.plan, args.work, other_folders, args.outdated)


def build_stage(args: Namespace) -> MarkedStage:
    (name,) = args.stages
    places = Places(args.work, args.data, args.plugin, args.root, args.text)
    return MarkedStage(name, args.command, places, args.data_stage)


def check_choice(args: Namespace) -> None:
    build_plan(args).check_choice(args.stages)


def check_needs(args: Namespace) -> None:
    (name,) = args.stages
    build_plan(args).check_needs(name)


def print_locks(args: Namespace) -> None:
    (name,) = args.stages
    for lock in build_plan(args).locks_of(name):
        print("--shared" if lock.is_shared else "--exclusive", lock.path)


def print_if_outdated(args: Namespace) -> None:
    if build_stage(args).is_outdated():
        print(*args.stages)


def run(args: Namespace) -> None:
    (name,) = args.stages
    # This comes before the locks, or it would wait for each running stage that needs this one.
    if build_stage(args).is_done():
        announce(f"{name}: done before")
        return

    plan = build_plan(args)
    with ExitStack() as stack:
        lock_files = [stack.enter_context(lock.acquire()) for lock in plan.locks_of(name)]
        descriptors = [file.fileno() for file in lock_files]
        plan.check_needs(name)
        stage = build_stage(args)
        stage.report_change()
        run_stage(stage, partial(launch, name, args.command, descriptors))


def launch(name: str, command: list[str], lock_descriptors: list[int]) -> None:
    """Run a stage's command on the cards at hand, and exit with its status if it fails.

    It inherits the locks, so they are held for as long as it works, even if this process is killed.
    """
    process = subprocess.Popen(["bash", LAUNCHER, name, *command], pass_fds=lock_descriptors)
    try:
        status = process.wait()
    except KeyboardInterrupt:
        process.wait()  # Ctrl-C has reached the command too, which may need time to stop.
        raise
    if status < 0:
        sys.exit(SIGNAL_STATUS - status)
    if status > 0:
        sys.exit(status)


def exit_on_signal(number: int, _frame: FrameType | None) -> None:
    """Exit by an exception, so that a stage is marked as failed at the time limit of a job."""
    sys.exit(SIGNAL_STATUS + number)


ACTIONS = {
    "check-choice": check_choice,
    "run": run,
    "outdated": print_if_outdated,
    "locks": print_locks,
    "check-needs": check_needs,
}


def main() -> None:
    args = parse_arguments(sys.argv[1:])
    with suppress(locale.Error):  # A shell, too, falls back on the C locale.
        locale.setlocale(locale.LC_COLLATE, "")
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # Under nohup it must stay ignored.
            signal.signal(number, exit_on_signal)
    try:
        ACTIONS[args.action](args)
    except (InputError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(SIGNAL_STATUS + signal.SIGINT)


if __name__ == "__main__":
    main()
