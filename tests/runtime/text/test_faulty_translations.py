"""The judgement of one translation. All text here is model-written and model-labelled."""

import subprocess
import sys

import pytest

from fairseq_ext.runtime.text.faults import Fault, find_fault

SOURCE = "A woman sells apples at the market."


@pytest.mark.parametrize(
    ("source", "translation"),
    [
        (SOURCE, "Eine Frau verkauft Äpfel Äpfel Äpfel Äpfel."),
        (SOURCE, "Eine Frau verkauft auf dem Markt auf dem Markt auf dem Markt."),
        (SOURCE, "Eine Frau mit einem Korb und einem Korb und einem Korb."),
        (SOURCE, "Eine Frau verkauft Äpfel am Markt. Eine Frau verkauft Äpfel am Markt."),
        (SOURCE, "Eine Frau steht am Marktplatzplatzplatzplatz."),
        (SOURCE, "Eine Frau verkauft Äpfel" + "." * 30),
        (SOURCE, "一个女人在市场上卖苹果苹果苹果苹果。"),
        (SOURCE, "Женщина продаёт яблоки, яблоки, яблоки, яблоки."),
        ("No, no, no.", "Nein, " * 20),
        ("Apples", "Äpfel " * 5),
    ],
)
def test_a_short_loop_is_found(source, translation):
    assert find_fault(source, translation) is Fault.LOOP
    assert find_fault(source, translation, keep_copies=True) is Fault.LOOP


@pytest.mark.parametrize(
    ("source", "translation"),
    [
        (SOURCE, SOURCE),
        (SOURCE, "a woman sells apples at the market"),
        ("We walked home.", "We walked home."),
        ("Zwei Hunde spielen im Schnee.", "Zwei Hunde spielen im Schnee."),
        ("It’s on www.example.org for you to read", "It's on www.example.org for you to read"),
        ("一个女人在市场上卖苹果。", "一个女人在市场上卖苹果。"),
        ("एक औरत बाज़ार में सेब बेचती है।", "एक औरत बाज़ार में सेब बेचती है।"),
    ],
)
def test_a_copied_sentence_is_found_unless_copies_are_wanted(source, translation):
    assert find_fault(source, translation) is Fault.COPY
    assert find_fault(source, translation, keep_copies=True) is None


@pytest.mark.parametrize(
    ("source", "translation"),
    [
        ("No, no, no, no, no!", "Nein, nein, nein, nein, nein!"),
        ("Hahahahaha", "哈哈哈哈哈"),
        ("Row the boat. Row the boat.", "Fais avancer le petit bateau. " * 2),
        ("The code is 70000.", "Der Code ist sieben null null null null."),
        ("It cost a trillion.", "Cela a coûté 1 000 000 000 000."),
        ("Contents " + "." * 30 + " 4", "Inhalt " + "." * 30 + " 4"),
        ("Skaters love the rink.", "Eisschnellläufer lieben die Eisschnelllaufbahn."),
        ("Freedom of press and speech", "La liberté de la presse et la liberté de la parole"),
        ("Those who do that", "Die, die die Arbeit tun"),
        ('She sang "let it be".', 'Sie sang gestern Abend "let it be".'),
        ("Jeg har ikke sett den.", "Eg har ikkje sett den."),
    ],
)
def test_a_right_translation_is_kept(source, translation):
    assert find_fault(source, translation) is None


@pytest.mark.parametrize(
    "line",
    [
        "Ludwig van Beethoven",
        "Anna Berg, Ole Lind and Maria de Souza",
        "1,250.75 (+3.5%)",
        "https://example.org/how-to-bake-a-good-loaf?step=two",
        "anna.berg@example.org",
        "Terms of use",
        "Hotel Europa.",
        "{count} / {total} %s max_line_length",
        "東京都",
        "",
    ],
)
def test_a_name_a_number_an_address_and_a_heading_may_be_copied(line):
    assert find_fault(line, line) is None


def test_a_copy_in_capitals_is_found():
    assert find_fault(SOURCE, SOURCE.upper()) is Fault.COPY
    assert find_fault(SOURCE.upper(), SOURCE.upper()) is Fault.COPY
    assert find_fault("NATO", "NATO") is None


def test_a_blank_translation_is_a_fault():
    assert find_fault(SOURCE, " ") is Fault.BLANK


def test_the_judgement_needs_no_torch():
    code = "import sys, fairseq_ext.runtime.text.faults; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
