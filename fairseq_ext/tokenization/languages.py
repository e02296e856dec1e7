"""Language codes, which may hold hyphens as `pt-BR` does, and the file names that hold them."""

import re
from collections import defaultdict
from collections.abc import Iterable

from fairseq_ext.errors import InputError

CODE = re.compile(r"\w+(?:-\w+)*")
UNNAMED = "src", "tgt"
"""The languages of a model that names none."""
DATASET = re.compile(r"(?P<split>[^.]+)\.(?P<pair>[^.]+-[^.]+)\.(?P<lang>[^.]+)(\.idx)?")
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
_SHORT_CODES = {
    other: short
    for short, others in re.findall(r"(\w+)=(\S+)", _OTHER_CODES)
    for other in others.split(",")
}
_CHINESE_AND_JAPANESE = {"zh", "ja", "yue", "wuu", "lzh", "gan", "hak", "hsn", "cjy", "nan"}


def check_direction(source: str, target: str) -> None:
    if source == target or not all(map(CODE.fullmatch, (source, target))):
        raise InputError(
            "-s and -t must differ, and hold only letters, digits, _ and inner hyphens"
        )


def primary(code: str) -> str:
    """The language alone: `zh` of `zh-TW` and of `zh_CN`."""
    return re.split("[-_]", code)[0].lower()


def short_code(code: str) -> str:
    """The code under which a language's rules for text are found: `de` for `deu_Latn`."""
    language = primary(code)
    return _SHORT_CODES.get(language, language)


def has_sentence_spaces(code: str) -> bool:
    """Whether a language puts a space between sentences, as even Thai and Korean do."""
    is_romanised = "latn" in code.lower()
    return is_romanised or short_code(code) not in _CHINESE_AND_JAPANESE


def language_pairs(file_names: Iterable[str]) -> set[tuple[str, str]]:
    """The directions in a `data-bin`. Its sides' names show at which hyphen a pair is parted."""
    sides = defaultdict(set)
    for name in filter(None, map(DATASET.fullmatch, file_names)):
        sides[name["pair"]].add(name["lang"])
    found = set()
    for pair, langs in sides.items():
        parted = [(pair[: cut.start()], pair[cut.end() :]) for cut in re.finditer("-", pair)]
        most = max(len(langs & {*both}) for both in parted)
        found |= {both for both in parted if len(langs & {*both}) == most > 0}
    return found
