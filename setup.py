"""Dependencies, also those of `install/small`. `constraints.txt` pins the tested versions."""

from setuptools import setup

# The default build of fairseq has wheels for these platforms alone, and no source.
HAS_FAIRSEQ = (
    'sys_platform == "linux" and platform_machine == "x86_64" '
    'and python_version >= "3.11" and python_version < "3.13"'
)
# Where a library's recent releases have no wheel, pip would try to compile them.
INTEL_MAC = 'sys_platform == "darwin" and platform_machine == "x86_64"'
LACKS_SENTENCEX = (
    '(sys_platform == "darwin" and python_version < "3.11") '
    'or (sys_platform == "win32" and platform_machine == "ARM64")'
)

TRANSLATING = [
    "numpy>=2,<3",
    "onnxruntime>=1.21.1,<2",
    "sentencepiece>=0.2,<0.3",
    "sentencex>=0.6.1,<2",
    # These only keep pip to releases that have a wheel. Before 1.0, sentencex was plain Python.
    f"sentencepiece<0.2.3; {INTEL_MAC}",
    f"sentencex<1; {LACKS_SENTENCEX}",
]
MOSES = ["sacremoses>=0.1,<1", "subword-nmt>=0.3.7,<1"]
DOCUMENTS = ["markdown-it-py>=3,<5", "polib>=1.2,<2"]
TRANSLATING_EXTRAS = {"documents": DOCUMENTS, "moses": MOSES, "tokenizers": ["tokenizers>=0.22,<1"]}

TRAINING = [
    "ve-fairseq==0.12.3",
    "torch>=2.6,<3",
    "hydra-core>=1.3.2,<1.4",
    "omegaconf>=2.3,<2.4",
    "sacrebleu>=2.4,<3",
    "onnx>=1.16,<2",
    "filelock>=3.12",
    "tabulate>=0.9",
    "tqdm>=4.66,<5",
]
JINJA = "jinja2>=3.1,<4"
CTRANSLATE2 = ["ctranslate2>=4.6,<5"]
HF = ["transformers>=4.56,<6", "peft>=0.17,<1", "psutil>=5.9", "langcodes>=3.5,<4", JINJA]
REPORT = [JINJA, "matplotlib>=3.8,<4"]
TRITON = ["triton>=3.2"]
TEST = [
    "pytest>=8",
    "pytest-xdist>=3.8",
    "ruff",
    "mypy",
    "tensorboardX",
    "setuptools>=77",
    *CTRANSLATE2,
    *HF,
    *REPORT,
    *TRITON,
]


def with_fairseq(requirements: list[str]) -> list[str]:
    """Limit requirements to the platforms that get fairseq, since no others could use them."""
    return [f"{requirement}; {HAS_FAIRSEQ}" for requirement in requirements]


if __name__ == "__main__":
    setup(
        install_requires=[*TRANSLATING, *DOCUMENTS, *MOSES, *with_fairseq(TRAINING)],
        extras_require={
            **TRANSLATING_EXTRAS,
            "ctranslate2": with_fairseq(CTRANSLATE2),
            "hf": with_fairseq(HF),
            "report": with_fairseq(REPORT),
            "triton": with_fairseq(TRITON),
            "test": with_fairseq(TEST),
        },
    )
