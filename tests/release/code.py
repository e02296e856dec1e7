"""The source of an earlier release, from git."""

import shutil
import subprocess

import pytest

from tests.support import ROOT


def release_code(commit, folder):
    """Python imports the package from there, if that folder is the working one."""
    command = ["git", "archive", commit, "fairseq_ext"]
    archive = shutil.which("git") and subprocess.run(command, cwd=ROOT, capture_output=True).stdout
    if not archive:
        pytest.skip(f"this checkout has no git history with commit {commit}")
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder
