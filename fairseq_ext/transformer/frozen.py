from fairseq_ext.transformer.kernels import (  # noqa: F401  # RENAMED
    JoinedKernels,
    PackedKernels,
    frozen_kernels,
)
