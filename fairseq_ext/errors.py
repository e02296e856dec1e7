"""The error for mistakes that the user can put right."""


class InputError(ValueError):
    """A file, flag or argument cannot be used. The message gives the cause and the remedy."""
