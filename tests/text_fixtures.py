"""Scores, language models and tokenizers for the tests of text handling."""

import io

import sentencepiece
import torch

import fsa_train as ft


def make_one_hot_scores(lang, unit_names):
    """Return (1, T, C) scores and their lengths, with one frame for each unit and then a blank."""
    classes = [label for name in unit_names for label in (lang.classes.id(name), lang.blank)]
    return 60 * torch.eye(lang.num_classes)[None, classes] - 60, [len(classes)]


def decode_units(lang, graph, unit_names):
    """Return the text of the word lattice's best path, for one-hot scores of these units."""
    lattice = ft.intersect(graph, *make_one_hot_scores(lang, unit_names), search_beam=59)
    return lattice.words(lang).best_path()[0].text


def write_unigram_lm(path, log10_probabilities):
    """Write a unigram ARPA file in which `</s>` has probability 1, and return its path."""
    unigrams = {"<s>": -99, "</s>": 0, **log10_probabilities}
    rows = [f"{score}\t{word}\n" for word, score in unigrams.items()]
    text = f"\\data\\\nngram 1={len(rows)}\n\n\\1-grams:\n{''.join(rows)}\n\\end\\\n"
    path.write_text(text, encoding="utf-8")
    return path


def train_sentencepiece(path, texts, **options):
    """Write a small sentencepiece model to `path`, and return its processor."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts * 20),
        model_writer=model,
        **{"vocab_size": 60, "hard_vocab_limit": False, "minloglevel": 2} | options,
    )
    path.write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
