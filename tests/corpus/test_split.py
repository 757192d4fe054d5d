"""The split into train and dev, and the history of an utterance in its session."""

from kaldi_directory import write_kaldi_directory

from fsa_train.corpus.reading import read_corpus, split_train_dev
from fsa_train.corpus.split import CorpusSplit


def test_the_dev_split_holds_out_speakers_unless_there_are_too_few(tmp_path):
    cuts = read_corpus(write_kaldi_directory(tmp_path))
    ids_by_split = [[cut.id for cut in split] for split in split_train_dev(cuts, 0.5)]
    assert sorted(ids_by_split) == [["a", "b"], ["c"]]
    assert [len(split) for split in split_train_dev(cuts[:2], 0.1)] == [1, 1]


def read_histories(directory):
    """Return the concatenated ids in each utterance's history, by the utterance's id."""
    split = CorpusSplit.from_cuts(read_corpus(directory))
    ids = [cut.id for cut in split]
    return {
        utterance_id: "".join(
            ids[earlier_index] for earlier_index in split.get_history_indices(index, 9)
        )
        for index, utterance_id in enumerate(ids)
    }


def test_the_history_is_the_earlier_utterances_of_the_session(tmp_path):
    write_kaldi_directory(
        tmp_path,
        wav_scp="r9 r1.wav\nr10 r1.wav\nother r1.wav\n",
        segments="a r9 0.5 0.9\nb r9 0 0.4\nc r10 0.2 0.6\nd r10 0.3 1.5\n"
        "e other 0 1\nf r9 1 1.2\n",
        text="\n".join("abcdef"),
    )
    assert read_histories(tmp_path) == {"a": "b", "b": "", "c": "", "d": "c", "e": "", "f": "ba"}

    # In one session, r10 follows r9.
    (tmp_path / "utt2session").write_text("a s\nb s\nc s\nd s\nf s\n")
    histories = read_histories(tmp_path)
    assert (histories["c"], histories["d"], histories["e"]) == ("baf", "bafc", "")

    # They are now the two channels of a call. d ends after a and f, so it is in neither history.
    (tmp_path / "reco2file_and_channel").write_text("r9 call A\nr10 call B\n")
    expected = {"a": "bc", "b": "", "c": "b", "d": "bc", "e": "", "f": "bca"}
    assert read_histories(tmp_path) == expected
