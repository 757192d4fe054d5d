"""Generated pronunciations, checked against languages whose spelling rules are known."""

import logging
import pickle
import random
import re

import pytest

import fsa_train as ft
from fsa_train.recipe.model import GENERATED_LEXICON_PATH, write_generated_lexicon

ARPA = "\\data\\\nngram 1=5\n\\1-grams:\n-1 </s>\n-99 <s>\n-1 {}\n-1 {}\n-1 1912\n\\end\\\n"


def pronounce_latin(word):
    """Apply rules with a digraph, a letter of two phones, and a letter that depends on the next."""
    word = re.sub("c(?=[ei])", "s", word.replace("sh", "Z")).replace("c", "k").replace("x", "ks")
    return " ".join(word.upper())


def make_latin_words(count):
    rng = random.Random(0)
    onsets = ["c", "c", "sh", "s", "x", "t", "m"]
    syllables = [onset + vowel for onset in onsets for vowel in "aeio"]
    words = ("".join(rng.choices(syllables, k=rng.randint(2, 4))) for _ in range(2 * count))
    return list(dict.fromkeys(words))[:count]


def get_phones(lang, word):
    """Return the first pronunciation with which `lang` compiles `word`."""
    lang = lang.with_words([word])
    word_splits, row_splits, units, _ = lang.lexicon.pronunciations
    index = word_splits[lang.word_ids(word)[0]]
    return " ".join(lang.units.get_symbols(units[row_splits[index] : row_splits[index + 1]]))


@pytest.fixture(scope="module")
def latin_lexicon():
    return {word: pronounce_latin(word) for word in make_latin_words(100)}


def test_100_entries_teach_the_spelling_rules(latin_lexicon):
    lang = ft.Lang.build(list(latin_lexicon), latin_lexicon, g2p=True)
    new_words = make_latin_words(300)[100:]
    correct_count = sum(get_phones(lang, word) == pronounce_latin(word) for word in new_words)
    assert correct_count >= 196


@pytest.mark.parametrize(
    ("lexicon", "word", "expected"),
    [
        ({"кот": "k o t", "ток": "t o k", "так": "t a k"}, "каток", "k a t o k"),
        ({"가": "g a", "노": "n o", "나": "n a", "구": "g u"}, "고누", "g o n u"),
        ({"みか": "m i k a", "かさ": "k a s a", "さみ": "s a m i"}, "さかみ", "s a k a m i"),
        ({"cafe": "K A F E", "face": "F A K E"}, "fé-ca", "F E K A"),
    ],
)
def test_other_scripts_and_unseen_accents(lexicon, word, expected):
    lang = ft.Lang.build([list(lexicon)], lexicon, g2p=True)
    assert " ".join(lang.lexicon.tokenizer(word)) == expected


@pytest.mark.parametrize("word", ["m3", "[cat]", "c++", "кот", "taz"])
def test_digits_tags_and_unseen_letters_train_as_unknown(latin_lexicon, word):
    lang = ft.Lang.build([*latin_lexicon, word], latin_lexicon, g2p=True)
    assert lang.word_ids(word) == [lang.words.id("<unk>")]
    assert not lang.generated_words


def test_a_lexicon_without_letters_generates_nothing():
    lang = ft.Lang.build(["1 2"], {"1": "W AH N", "2": "T UW"}, g2p=True)
    with pytest.raises(ft.InputError, match="'one' is not in the lexicon"):
        lang.word_ids("one")


def test_a_stored_lang_generates_the_words_of_an_lm(latin_lexicon, tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        lang = ft.Lang.build([*latin_lexicon, "shatomexica"], latin_lexicon, g2p=True)
    assert "generated pronunciations for 1 words" in caplog.text
    lang.save(tmp_path / "lang")
    lang = pickle.loads(pickle.dumps(ft.Lang.load(tmp_path / "lang")))
    (tmp_path / "lm.arpa").write_text(ARPA.format("mamamamace", next(iter(latin_lexicon))))
    graph = lang.decoding_graph(tmp_path / "lm.arpa")
    assert graph.word_symbols.id("mamamamace") in graph.aux_labels
    assert "1912" not in graph.word_symbols
    write_generated_lexicon(lang, graph, tmp_path)
    assert (tmp_path / GENERATED_LEXICON_PATH).read_text().splitlines() == [
        "shatomexica Z A T O M E K S I K A",
        "mamamamace M A M A M A M A S E",
    ]
