from fairseq_ext.ops.ctc import adjacent_repeats  # noqa: F401, I001  # RENAMED
from fairseq_ext.ops.ctc import is_filler  # noqa: F401  # RENAMED
from fairseq_ext.ops.ctc import without_fillers  # noqa: F401  # RENAMED
from fairseq_ext.ops.fertility import spare_copies  # noqa: F401  # RENAMED
