"""The error for mistakes that the user can put right."""


class InputError(ValueError):
    """A file, flag or argument cannot be used. The message gives the cause and the remedy."""


def overflow(model: object) -> InputError:
    """Make the error for scores that have come out as NaN or infinite."""
    return InputError(
        f"{model} gives scores that are NaN or infinite: if you asked for half precision, it "
        "overflows there, so leave out --fp16; otherwise its training diverged, so take an earlier "
        "checkpoint"
    )


def newer_format(stored: object, version: object, known: int) -> InputError:
    """Make the error for a folder or checkpoint that a later release wrote."""
    return InputError(
        f"{stored} has format {version!r}, but this fairseq-ext reads format {known}; upgrade it"
    )
