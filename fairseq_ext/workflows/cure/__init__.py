"""The parts of `fairseq-ext cure`, which runs the other commands one after another."""
