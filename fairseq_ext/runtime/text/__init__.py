"""Text as people write it, for a model that knows only plain sentences.

`sentences` cuts a line up. `spans` finds what must come through unchanged, and `source` makes the
model's input without that, in the `spelling` that the model knows. `pipeline` decodes until a
result is whole. `target` and `markup` put the spans back where `alignment` says that they belong.
"""
