"""The small install: the same package, with only the dependencies that run an exported model.

It has the full install's name, so that either replaces the other and no file has two owners. Its
version differs, or pip would take one for the other when it installs from a git URL.
"""

import runpy
import sys
from pathlib import Path

from setuptools import find_packages, setup

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path("../..")  # setuptools refuses an absolute path.

settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
project = settings["project"]
contents = settings["tool"]["setuptools"]
dependencies = runpy.run_path(str(ROOT / "setup.py"))
scripts = [f"{name} = {function}" for name, function in project["scripts"].items()]

setup(
    name=project["name"],
    version=f"{project['version']}+small",
    description=project["description"],
    license_expression=project["license"],
    python_requires=project["requires-python"],
    entry_points={"console_scripts": scripts},
    packages=find_packages(ROOT, include=contents["packages"]["find"]["include"]),
    package_dir={"fairseq_ext": (ROOT / "fairseq_ext").as_posix()},
    package_data=contents["package-data"],
    install_requires=dependencies["TRANSLATING"],
    extras_require=dependencies["TRANSLATING_EXTRAS"],
)
