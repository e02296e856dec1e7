"""`fairseq-ext prepare`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fairseq_ext.checkpoints.reading import Checkpoint
from fairseq_ext.cli import options
from fairseq_ext.cli.screening import (
    add_screening,
    add_trust_order,
    chosen_screening,
    screening_flags,
)
from fairseq_ext.data.encoding import Vocabulary
from fairseq_ext.data.prepare import Corpus, prepare
from fairseq_ext.errors import InputError
from fairseq_ext.flags import flag_of, given_flags
from fairseq_ext.nat.teacher.loading import teacher_vocabularies
from fairseq_ext.tokenization.config import TokenizerConfig


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    options.add_languages(parser, "teacher")
    given = parser.add_mutually_exclusive_group(required=True)
    text = "source text alone, as sentences or paragraphs, in place of the three splits"
    given.add_argument("--text", type=Path, metavar="FILE", help=text)
    options.add_join_lines(parser)
    text = "reads PREFIX.LANG, which may also end in .gz, .bz2 or .xz"
    for split in options.SPLITS:
        (given.add_argument if split == "train" else add)(f"--{split}", metavar="PREFIX", help=text)
    text = "the targets of all splits are a teacher's translations, not references"
    add("--distilled", action="store_true", help=text)
    add_screening(parser)
    add_trust_order(parser)
    text = "more text in the source language, for the teacher to translate and the student to learn"
    add("--extra", type=Path, metavar="FILE", help=text)
    add("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    add("--teacher", type=Path, metavar="T.pt", help="take its dictionaries and subwords")
    options.add_teacher_dict(parser)
    options.add_tokenizer(parser)
    add("--sentencepiece", type=Path, metavar="MODEL", help="default: learn one")
    add("--dict", type=Path, metavar="FILE", help="a joint fairseq dictionary")
    text = f"the most subwords to learn ({options.VOCAB_SIZE})"
    add("--vocab-size", type=options.positive, default=options.VOCAB_SIZE, help=text)
    text = "one a language; the subwords are joint"
    add("--separate-dictionaries", action="store_true", help=text)


def run(args: Namespace) -> None:
    prefixes = {split: getattr(args, split) for split in options.SPLITS if getattr(args, split)}
    if args.text and (prefixes or args.distilled):
        raise InputError("--text makes its own splits; leave out --valid, --test and --distilled")
    if args.join_lines is not None and not args.text:
        raise InputError("--join-lines and --no-join-lines are for --text; pairs keep their lines")
    if not args.distilled and (flags := screening_flags(args)):
        raise InputError(f"{flags[0]} goes with --distilled; references are never dropped")
    vocabulary = Vocabulary(
        args.sentencepiece, args.dict, args.vocab_size, args.separate_dictionaries
    )
    languages = (args.source_lang, args.target_lang)
    given = given_flags(TokenizerConfig, args)
    if args.teacher:
        if args.sentencepiece or args.dict or args.separate_dictionaries:
            raise InputError("--teacher brings its own subwords and dictionaries; give no others")
        words = teacher_vocabularies(Checkpoint(args.teacher), *languages, args.teacher_dict)
        vocabulary.teacher = words
        vocabulary.config = TokenizerConfig(**given)
        languages = words.source_lang, words.target_lang
    elif given or args.teacher_dict:
        flag = flag_of(next(iter(given), "teacher_dict"))
        raise InputError(f"{flag} describes a --teacher, and none is given")
    elif not all(languages):
        raise InputError("give the two languages in -s and -t")
    elif args.text and not args.dict:
        raise InputError(
            "--text has no targets to learn subwords from; give the --teacher, or for one that "
            "teaches by its text alone, begin with `fairseq-ext split-text`"
        )
    screening = chosen_screening(args) if args.distilled else None
    corpus = Corpus(prefixes, args.text, args.extra, screening, args.trust_order, args.join_lines)
    prepare(languages, corpus, vocabulary, args.out)
