"""Text as people write it, for a model that knows only plain sentences.

`sentences` cuts a line up. `spans` finds what must come through unchanged, and `source` makes the
model's input without that. `pipeline` decodes until a result is whole, and `target` puts the spans
back where `alignment` says that they belong.
"""
