from fairseq_ext.checkpoints.untrained import training_config, write_start  # noqa: F401  # RENAMED
