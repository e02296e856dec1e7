"""Language codes, which may hold hyphens as `pt-BR` does, and the file names that hold them."""

import re
from collections import defaultdict
from collections.abc import Iterable

from fairseq_ext.errors import InputError

LANGUAGE_CODE = re.compile(r"\w+(?:-\w+)*")
UNNAMED_LANGUAGES = "src", "tgt"
"""The languages of a model that names none."""
DATASET_FILE = re.compile(r"(?P<split>[^.]+)\.(?P<pair>[^.]+-[^.]+)\.(?P<lang>[^.]+)(\.idx)?")
"""The name of one side of a split, in a `data-bin`."""

# The other codes of each language for which text is handled by rules of its own: those of ISO
# 639-2 and 639-3, and those that NLLB and OPUS use. The small install lacks `langcodes`.
_OTHER_CODES = """
    ab=abk am=amh an=arg ar=ara,arb,acq,aeb,ajp,ars av=ava ay=aym,ayr az=aze,azj ba=bak bg=bul
    bm=bam bn=ben bs=bos ca=cat ce=che co=cos cs=ces,cze cv=chv da=dan de=deu,ger el=ell,gre en=eng
    es=spa et=est,ekk eu=eus,baq fi=fin fo=fao fr=fra,fre gl=glg gn=grn,gug gu=guj hi=hin hr=hrv
    ht=hat hu=hun hy=hye,arm is=isl,ice it=ita ja=jpn,jap,jp kk=kaz kl=kal kn=kan ko=kor kv=kom,kpv
    la=lat lb=ltz li=lim ln=lin lv=lav,lvs mg=mlg,plt mk=mkd,mac ml=mal mr=mar my=mya,bur nb=nob
    nl=nld,dut nn=nno no=nor oc=oci os=oss pa=pan pl=pol pt=por,pob qu=que,quy,quz rm=roh ru=rus
    sa=san se=sme sg=sag sh=hbs sk=slk,slo sl=slv sq=sqi,alb,als sr=srp,cnr ta=tam te=tel tr=tur
    tt=tat ty=tah uk=ukr wa=wln wo=wol zh=zho,chi,cmn,zhs,zht
"""
_CHINESE_AND_JAPANESE = {"zh", "ja", "yue", "wuu", "lzh", "gan", "hak", "hsn", "cjy", "nan"}


def _parse_codes(table: str) -> dict[str, str]:
    """Map each other code to the short one, from entries such as `de=deu,ger`."""
    short_codes = {}
    for entry in table.split():
        short, others = entry.split("=")
        for other in others.split(","):
            short_codes[other] = short
    return short_codes


_SHORT_CODES = _parse_codes(_OTHER_CODES)


def check_direction(source: str, target: str) -> None:
    are_codes = LANGUAGE_CODE.fullmatch(source) and LANGUAGE_CODE.fullmatch(target)
    if source == target or not are_codes:
        raise InputError(
            "-s and -t must differ, and hold only letters, digits, _ and inner hyphens"
        )


def primary_language(code: str) -> str:
    """Return the language without its region or script: `zh` of `zh-TW` and of `zh_CN`."""
    return re.split("[-_]", code)[0].lower()


def short_code(code: str) -> str:
    """Return the code under which a language's rules for text are found: `de` for `deu_Latn`."""
    language = primary_language(code)
    return _SHORT_CODES.get(language, language)


def has_sentence_spaces(code: str) -> bool:
    """Tell whether a language puts a space between sentences, as even Thai and Korean do."""
    is_romanised = "latn" in code.lower()
    return is_romanised or short_code(code) not in _CHINESE_AND_JAPANESE


def language_pairs(file_names: Iterable[str]) -> set[tuple[str, str]]:
    """Find the source and target language of each direction in a `data-bin`."""
    sides_of_pair = defaultdict(set)
    for file_name in file_names:
        if match := DATASET_FILE.fullmatch(file_name):
            sides_of_pair[match["pair"]].add(match["lang"])
    directions = set()
    for pair, sides in sides_of_pair.items():
        directions |= _split_pair(pair, sides)
    return directions


def _split_pair(pair: str, sides: set[str]) -> set[tuple[str, str]]:
    """Split a name such as `pt-BR-en` at each hyphen that gives the most of its files' `sides`."""
    matched_sides = {}
    for hyphen in re.finditer("-", pair):
        source = pair[: hyphen.start()]
        target = pair[hyphen.end() :]
        matched_sides[source, target] = len(sides & {source, target})
    most = max(matched_sides.values())
    if most == 0:
        return set()
    return {direction for direction, count in matched_sides.items() if count == most}
