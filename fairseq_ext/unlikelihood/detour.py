from fairseq_ext.unlikelihood.rules import Detours  # noqa: F401  # RENAMED
