"""Programs that fork with a `Translator`, which `test_forking.py` runs in processes of their own.

The arguments are a JSON object of `Translator`'s arguments, a text file, and the programs' names.
"""

import gc
import json
import multiprocessing
import os
import shutil
import sys
import threading
import time
from pathlib import Path

from fairseq_ext import InputError, Translator

if "WITHOUT_OPENMP_PAUSE" in os.environ:
    from fairseq_ext.nat.engines import openmp

    openmp._find_pause = lambda: None

if "WITHOUT_WEIGHTS_FROM_MEMORY" in os.environ:
    import onnxruntime

    onnxruntime.SessionOptions.add_external_initializers_from_files_in_memory = None

ARGUMENTS = json.loads(sys.argv[1])
LINES = Path(sys.argv[2]).read_text("utf-8").splitlines()
translator = Translator(**ARGUMENTS)


def translate(workers=1):
    return list(translator.details(LINES, max_tokens=100, workers=workers))


def in_child(action):
    """Run an action in a forked child, which then exits as a program does, freeing all."""
    child = os.fork()
    if child == 0:
        action()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0


def check(expected, workers=1):
    assert len({line["translation"] for line in expected}) > len(LINES) / 2
    assert translate(workers) == expected


def idle_child():
    in_child(lambda: None)


def child_that_drops_it():
    def drop():
        global translator
        del translator
        gc.collect()

    in_child(drop)


def child_that_translates_first():
    reader, writer = multiprocessing.Pipe()
    in_child(lambda: writer.send(translator.translate(LINES)))
    assert reader.recv() == translator.translate(LINES)


def children_and_grandchildren():
    expected = translate(workers=2)

    def child():
        in_child(lambda: check(expected))
        check(expected, workers=2)
        in_child(lambda: check(expected))
        idle_child()

    in_child(child)
    check(expected)


def child_with_a_translator_of_its_own():
    expected = translator.translate(LINES)

    def child():
        assert Translator(**ARGUMENTS).translate(LINES) == expected

    in_child(child)


def half_read_stream():
    expected = translator.translate(LINES)
    stream = translator.stream(LINES, buffer_size=7, workers=2)
    first = next(stream)

    def finish():
        assert [first, *stream] == expected

    in_child(finish)
    finish()


def pool():
    expected = translate()
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as processes:
        assert processes.map(translate, [1, 2, 1]) == [expected] * 3


def busy_parent():
    """Fork while other threads translate. Their results are right too."""
    expected = translate()
    stop = threading.Event()
    results = []

    def work():
        while not stop.is_set():
            results.append(translate(workers=2))

    threads = [threading.Thread(target=work) for _ in range(2)]
    for thread in threads:
        thread.start()
    for _ in range(3):
        time.sleep(0.03)
        child = multiprocessing.get_context("fork").Process(target=check, args=[expected])
        child.start()
        child.join()
        assert child.exitcode == 0
    stop.set()
    for thread in threads:
        thread.join()
    assert results and all(result == expected for result in results)


def child_keeps_its_threads():
    def count_started_threads():
        before = len(os.listdir("/proc/self/task"))
        translate()
        assert len(os.listdir("/proc/self/task")) > before

    translate()
    in_child(count_started_threads)


def replaced_folder():
    expected = translate()
    folder = Path(ARGUMENTS["folder"])
    moved = folder.rename(folder.with_name("moved"))
    in_child(lambda: check(expected))
    shutil.copytree(moved, folder)
    shutil.rmtree(moved)
    for file in folder.glob("*.weights"):
        file.write_bytes(bytes(file.stat().st_size))
    in_child(lambda: check(expected))


def overwritten_weights():
    def refuse():
        try:
            translate()
        except InputError as error:
            assert "encode.weights has changed since the model was opened" in str(error)
        else:
            raise AssertionError("it translated with other weights")

    with Path(ARGUMENTS["folder"], "encode.weights").open("r+b") as file:
        file.write(b"other weights")
    in_child(refuse)


for name in sys.argv[3:]:
    globals()[name]()
    print(name, flush=True)
