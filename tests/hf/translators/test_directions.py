"""The code that a translator is given for a language, with the real models' lists of codes."""

from types import SimpleNamespace

import pytest
from transformers.models.m2m_100 import tokenization_m2m_100
from transformers.models.mbart50 import tokenization_mbart50
from transformers.models.nllb import tokenization_nllb

from fairseq_ext import InputError
from fairseq_ext.hf.translators.directions import choose_direction

CODES = {
    "nllb": tokenization_nllb.FAIRSEQ_LANGUAGE_CODES,
    "m2m100": tokenization_m2m_100.FAIRSEQ_LANGUAGE_CODES["m2m100"],
    "mbart50": tokenization_mbart50.FAIRSEQ_LANGUAGE_CODES,
    "portuguese": ["por", "pob"],
    "chinese": ["cmn", "cmn_Hans", "cmn_Hant", "nan", "yue_Hans", "yue_Hant", "zho"],
    "romance": ["es", "es_MX", "fr", "fr_CA", "pt", "pt_br", "pt_BR", "pt_PT"],
}


def direction(source, target, own=("en", "mul"), codes=()):
    tokenizer = SimpleNamespace(
        source_lang=own[0],
        target_lang=own[1],
        supported_language_codes=[f">>{code}<<" for code in codes],
    )
    return choose_direction("model", None, tokenizer, source, target)


def chosen(model, given):
    return direction("en", given, codes=CODES[model]).prefix[2:-2]


@pytest.mark.parametrize(
    ("model", "pairs"),
    [
        ("portuguese", "pt-BR=pob pt_br=pob pt-PT=por pt=por"),
        ("nllb", "ko=kor_Hang ko-KR=kor_Hang no=nob_Latn nb=nob_Latn nn=nno_Latn ps=pbt_Arab"),
        ("nllb", "fa=pes_Arab fa-IR=pes_Arab fa-AF=prs_Arab ff=fuv_Latn qu=quy_Latn ms=zsm_Latn"),
        ("nllb", "ak=aka_Latn tw=twi_Latn az=azj_Latn az-IR=azb_Arab ku=kmr_Latn ku-Arab=ckb_Arab"),
        ("nllb", "ar-EG=arb_Arab ar-arz=arz_Arab iw=heb_Hebr fil=tgl_Latn zh-HK=zho_Hant"),
        ("m2m100", "nb=no nso=ns fil=tl pt-BR=pt zh-CN=zh"),
        ("mbart50", "ar-EG=ar_AR sw-TZ=sw_KE fil=tl_XX pob=pt_XX"),
        ("chinese", "zh=cmn_Hans zh-CN=cmn_Hans zh-TW=cmn_Hant yue=yue_Hant"),
        ("romance", "pt-BR=pt_BR pt-PT=pt_PT fr-ca=fr_CA fr-CH=fr es-419=es spa=es"),
    ],
)
def test_a_usual_code_finds_the_models_own(model, pairs):
    expected = dict(pair.split("=") for pair in pairs.split())
    assert {given: chosen(model, given) for given in expected} == expected


def test_each_language_of_m2m100_and_mbart50_is_found_in_nllb():
    for code in {*CODES["m2m100"], *CODES["mbart50"]} - {"br", "fy"}:
        assert chosen("nllb", code) in CODES["nllb"]


@pytest.mark.parametrize(
    ("model", "given", "offer"),
    [
        ("nllb", "sr-Latn", "srp_Cyrl, bos_Latn, hrv_Latn"),
        ("nllb", "quz", "quy_Latn"),
        ("m2m100", "nn", "no"),
        ("m2m100", "zh-TW", "zh"),
        ("m2m100", "ar-arz", "ar"),
        ("mbart50", "ms", "id_ID"),
        ("romance", "pob", "pt_BR, pt_br"),
    ],
)
def test_a_near_or_ambiguous_code_is_refused_with_its_candidates(model, given, offer):
    with pytest.raises(InputError, match=f"for -t {given}; it offers {offer}$"):
        chosen(model, given)


def test_a_direction_in_three_letter_codes_is_checked_unless_they_name_groups():
    for source, target in ("fr", "de"), ("en", "fr"):
        with pytest.raises(InputError, match=r"no single language for -[st] fr"):
            direction(source, target, own=("eng", "deu"))
    assert direction(None, None, own=("eng", "deu")).languages == ("en", "de")
    assert direction("zh-TW", "en", own=("zho", "eng")).languages == ("zh-TW", "en")
    assert direction("sv", "en", own=("gem", "eng")).languages == ("sv", "en")
