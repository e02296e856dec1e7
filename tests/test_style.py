"""Tricks that make a reader solve a line, and for which the linter has no rule."""

import ast

import pytest

from tests.support import ROOT

FOLDERS = ["fairseq_ext", "benchmarks", "scripts"]
SEQUENCES = (ast.List, ast.Tuple, ast.JoinedStr)


def is_truth_value(node):
    if isinstance(node, ast.UnaryOp):
        return isinstance(node.op, ast.Not)
    if isinstance(node, ast.Call):
        return ast.unparse(node.func) in ("bool", "any", "all", "isinstance")
    return isinstance(node, (ast.Compare, ast.BoolOp))


def is_sequence(node):
    if isinstance(node, ast.Constant):
        return isinstance(node.value, str)
    return isinstance(node, SEQUENCES)


def assigns_in_parallel(node):
    """Whether this is `a, b = x, y`. A swap has to be written so."""
    if not isinstance(node, ast.Assign):
        return False
    target = node.targets[0]
    if not isinstance(target, ast.Tuple) or not isinstance(node.value, ast.Tuple):
        return False
    return set(map(ast.unparse, target.elts)) != set(map(ast.unparse, node.value.elts))


def multiplies_by_truth(node):
    if not isinstance(node, ast.BinOp) or not isinstance(node.op, ast.Mult):
        return False
    sides = [node.left, node.right]
    return any(map(is_sequence, sides)) and any(map(is_truth_value, sides))


def indexes_by_truth(node):
    if not isinstance(node, ast.Subscript):
        return False
    return is_sequence(node.value) and is_truth_value(node.slice)


def tricks_in(source):
    checks = (assigns_in_parallel, multiplies_by_truth, indexes_by_truth)
    nodes = ast.walk(ast.parse(source))
    return [node for node in nodes if any(check(node) for check in checks)]


@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("a, b = x, y", 1),
        ("a, b = b, a", 0),
        ("a, b = pair", 0),
        ("['--flag'] * bool(value)", 1),
        ("'s' * (n != 1)", 1),
        ("[0] * n", 0),
        ("('no', 'yes')[n > 0]", 1),
        ("tokens[tokens > 0]", 0),
    ],
)
def test_tricks_are_recognised(line, count):
    assert len(tricks_in(line)) == count


@pytest.mark.parametrize("folder", FOLDERS)
def test_the_source_has_no_tricks(folder):
    found = []
    for file in sorted((ROOT / folder).rglob("*.py")):
        for node in tricks_in(file.read_text()):
            found.append(f"{file.relative_to(ROOT)}:{node.lineno}")
    assert not found, "\n".join(found)
