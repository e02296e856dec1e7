from fairseq_ext.data.vocabularies import (  # noqa: F401  # RENAMED
    check_shared_dictionaries,
    digest_dictionary,
    find_dictionary,
    load_dictionary,
)
