"""Dependencies. `constraints.txt` pins the versions that were tested."""

from setuptools import setup

CTRANSLATE2 = ["ctranslate2>=4.6,<5"]
HF = ["transformers>=4.56,<6", "peft>=0.17,<1", "langcodes>=3.5,<4", "jinja2>=3.1,<4"]
REPORT = ["jinja2>=3.1,<4", "matplotlib>=3.8,<4"]

setup(
    install_requires=[
        "ve-fairseq==0.12.3",
        "torch>=2.6,<3",
        "numpy>=2,<3",
        "hydra-core>=1.3.2,<1.4",
        "omegaconf>=2.3,<2.4",
        "sacrebleu>=2.4,<3",
        "sacremoses>=0.1,<1",
        "sentencepiece>=0.2,<0.3",
        "sentencex>=1.0.32,<2",
        "subword-nmt>=0.3.7,<1",
        "onnx>=1.16,<2",
        "onnxruntime>=1.21.1,<2",
        "filelock>=3.12",
        "tabulate>=0.9",
        "tqdm>=4.66,<5",
    ],
    extras_require={
        "ctranslate2": CTRANSLATE2,
        "hf": HF,
        "report": REPORT,
        "triton": ["triton>=3.2"],
        "test": [
            "pytest>=8",
            "pytest-xdist>=3.8",
            "ruff",
            "mypy",
            "tensorboardX",
            "setuptools>=77",
            "triton",
            *CTRANSLATE2,
            *HF,
            *REPORT,
        ],
    },
)
