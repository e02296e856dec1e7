"""Now `special_tokens`."""  # RENAMED

import sys

from fairseq_ext.transformer import special_tokens
from fairseq_ext.transformer.special_tokens import (  # noqa: F401  # RENAMED
    ARCHITECTURE,
    FORMAT,
    Frame,
    FramedTransformer,
    framed,
)

sys.modules[__name__] = special_tokens  # RENAMED: so that a patch of `FORMAT` takes effect.
