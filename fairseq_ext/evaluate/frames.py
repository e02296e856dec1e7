from fairseq_ext.evaluate.structured_text import EXAMPLES_PER_KIND as FRAMES  # noqa: F401  # RENAMED
