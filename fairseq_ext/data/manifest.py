"""A prepared folder's record of its added parts, and of what each was made from."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from fairseq_ext.errors import InputError, newer_format
from fairseq_ext.files.staging import staged

FORMAT = 1
NAME = "manifest.json"


@dataclass
class Part:
    """A dataset that was added to the stock `data-bin`."""

    prefix: str
    """The dataset's path within the folder, without `.bin` and `.idx`."""
    digest: str
    origin: str
    """The teacher, file or aligner that made it."""
    inputs: dict[str, str]
    """The digest of each dictionary and dataset that it belongs to."""


@dataclass
class Manifest:
    """The content of `manifest.json`."""

    source_lang: str
    target_lang: str
    dictionaries: dict[str, str]
    """By language, the digest of the dictionary that the corpus was encoded with."""
    parts: dict[str, Part] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "Manifest | None":
        """Read a folder's manifest. A plain `data-bin` has none."""
        path = folder / NAME
        if not path.exists():
            return None
        try:
            fields = json.loads(path.read_text("utf-8-sig"))
            version = fields.pop("format")
            if version == FORMAT:
                stored_parts = fields.pop("parts")
                parts = {name: Part(**part) for name, part in stored_parts.items()}
                return cls(**fields, parts=parts)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{path} is damaged ({error!r}); restore it, or remove it, then distill and align"
            ) from None
        raise newer_format(path, version, FORMAT)

    def write(self, folder: Path) -> None:
        fields = {"format": FORMAT} | asdict(self)
        with staged(folder / NAME) as draft:
            draft.write_text(json.dumps(fields, indent=2) + "\n", "utf-8")
