"""Detection and reading of a corpus in any supported layout, and its split into train and dev."""

import logging
import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from lhotse.cut import Cut

from fsa_train.common.errors import InputError, format_name_list
from fsa_train.common.files import walk_files
from fsa_train.corpus.audio_cache import clear_cache
from fsa_train.corpus.audio_directory import match_transcripts, read_audio_directory
from fsa_train.corpus.copies import find_components, find_copy_links, find_equal_key_links
from fsa_train.corpus.json_tables import is_json_table
from fsa_train.corpus.kaldi import read_kaldi
from fsa_train.corpus.manifests import find_manifests, read_manifests
from fsa_train.corpus.rows import find_referenced_files, is_table, read_rows
from fsa_train.corpus.split import get_original_id, strip_speed_affixes
from fsa_train.corpus.tables import has_path_column
from fsa_train.corpus.validation_report import ValidationReport

log = logging.getLogger(__name__)

_JSON_SUFFIXES = (".json", ".jsonl", ".jsonl.gz", ".json.gz", ".list")


def read_corpus(
    path: Path, transcribed: bool = True, shared_report: ValidationReport | None = None
) -> list[Cut]:
    """Read a corpus in any supported layout.

    Args:
        path: A directory, a table or a lhotse manifest.
        transcribed: Whether every utterance must have a transcript.
        shared_report: Collects the errors, which are otherwise raised. A caller that passes it also
            decides when to call `clear_cache`, so that several corpora can share piped audio.

    Returns:
        The valid utterances in order of id, each as a cut with one supervision.

    Raises:
        InputError: The corpus has errors, and `shared_report` is None. The message lists them all.
    """
    if shared_report is None:
        clear_cache()
    report = shared_report or ValidationReport()
    previous_error_count = len(report.errors)
    cuts: list[Cut] = []
    with report.catch_errors():
        cuts = _read_any_layout(path, transcribed, report)
    if not cuts and len(report.errors) == previous_error_count:
        report.errors.append(f"{path}: the corpus has no utterances")

    untranscribed_ids = [cut.id for cut in cuts if get_transcript(cut) is None]
    message = f"{path}: these utterances have no text: {format_name_list(untranscribed_ids, 1000)}"
    if untranscribed_ids and transcribed:
        report.errors.append(message)
        cuts = [cut for cut in cuts if get_transcript(cut) is not None]
    elif 0 < len(untranscribed_ids) < len(cuts):
        log.warning("%s; the other transcripts are not used as references", message)

    id_counts = Counter(cut.id for cut in cuts)
    repeated_ids = [cut_id for cut_id, count in id_counts.items() if count > 1]
    if repeated_ids:
        report.errors.append(
            f"{path}: these utterance ids are repeated: {format_name_list(repeated_ids, 1000)}"
        )
    if shared_report is None:
        report.raise_errors()
    return sorted(cuts, key=lambda cut: cut.id)


def _read_any_layout(path: Path, transcribed: bool, report: ValidationReport) -> list[Cut]:
    if not path.exists():
        raise InputError(f"{path}: no such corpus")
    if path.is_file():
        read_file = read_rows if is_table(path) else read_manifests
        return read_file(path, transcribed, report)
    if (path / "wav.scp").exists():
        return read_kaldi(path, transcribed, report)
    if find_manifests(path):
        return read_manifests(path, transcribed, report)
    tables = _find_tables(path)
    if len(tables) > 1:
        names = format_name_list(table.name for table in tables)
        raise InputError(f"{path}: it has several tables ({names}); pass one of them")
    if tables:
        return read_rows(tables[0], transcribed, report)
    return read_audio_directory(path, transcribed, report)


def _find_tables(directory: Path) -> list[Path]:
    """Return the tables that describe a directory, or none if its transcript files describe it."""
    delimited_paths = sorted(directory.glob("*.[ct]sv", case_sensitive=False))
    tables = list(filter(has_path_column, delimited_paths))
    if not tables:
        tables = [
            path
            for path in sorted(directory.iterdir())
            if path.name.lower().endswith(_JSON_SUFFIXES) and is_json_table(path)
        ]
    if not tables and not delimited_paths:
        return []
    transcript_by_audio, _ = match_transcripts(directory)
    transcript_names = [name for name in transcript_by_audio.values() if name]
    if any(name.lower().endswith(".txt") for name in transcript_names):
        return []
    if tables or transcript_names or any(directory.rglob("*.txt", case_sensitive=False)):
        return tables
    # These files have no path column. Reading one reports the columns that its header lacks.
    return delimited_paths


def list_corpus_files(corpus: Path) -> Iterator[Path]:
    """Yield the files that may describe the corpus, which need not include its audio files."""
    if corpus.is_dir():
        yield from walk_files(corpus)
        tables = [] if (corpus / "wav.scp").exists() else _find_tables(corpus)
    else:
        yield corpus
        for kind in ("recordings", "supervisions"):
            yield corpus.with_name(re.sub("recordings|supervisions", kind, corpus.name))
        tables = [corpus] if is_table(corpus) else []
    for table in tables:
        yield from find_referenced_files(table)


def get_transcript(cut: Cut) -> str:
    """Return the text of the cut's supervision, which is None in an untranscribed corpus."""
    return cut.supervisions[0].text


def split_train_dev(cuts: list[Cut], dev_fraction: float) -> tuple[list[Cut], list[Cut]]:
    """Split a corpus deterministically, keeping all copies of an utterance in the same split.

    Args:
        cuts: The corpus. Copies that only their samples reveal are kept together if
            `validate_corpora` has labelled them.
        dev_fraction: The fraction of speakers to hold out or, if there are too few speakers, the
            fraction of utterances.

    Returns:
        The training cuts and the dev cuts.

    Raises:
        InputError: The corpus is a single utterance, or copies of one.
    """
    original_ids = list(map(get_original_id, cuts))
    speakers = [
        strip_speed_affixes(cut.supervisions[0].speaker or "") or original_id
        for cut, original_id in zip(cuts, original_ids, strict=True)
    ]
    links = find_copy_links(cuts)
    # Speakers are held out only if the fraction amounts to at least half a speaker.
    for groups, min_dev_groups in ((speakers, 0.5), (original_ids, 0)):
        group_names = sorted(set(groups))
        if len(group_names) < 2 or len(group_names) * dev_fraction < min_dev_groups:
            continue
        dev_mask = _sample_groups(groups, group_names, dev_fraction)
        if any(dev_mask[first] != dev_mask[second] for first, second in links):
            components = find_components(len(cuts), [*links, *find_equal_key_links(groups)])
            sizes = Counter(components)
            if len(sizes) < 2 or len(sizes) * dev_fraction < min_dev_groups:
                continue
            # Copies can chain most of a corpus into one component, which must stay in train.
            candidates = [component for component, size in sizes.items() if 2 * size <= len(cuts)]
            dev_mask = _sample_groups(components, candidates, dev_fraction)
        train_cuts = [cut for cut, is_dev in zip(cuts, dev_mask, strict=True) if not is_dev]
        dev_cuts = [cut for cut, is_dev in zip(cuts, dev_mask, strict=True) if is_dev]
        return train_cuts, dev_cuts
    raise InputError(
        "one utterance, or copies of one, cannot be split into train and dev: give --dev"
    )


def _sample_groups[Group](
    groups: Sequence[Group], candidates: Sequence[Group], fraction: float
) -> list[bool]:
    """Sample `fraction` of `candidates`, at least one, and return which `groups` are sampled."""
    sample_size = max(1, round(fraction * len(candidates)))
    sampled_groups = set(random.Random(0).sample(candidates, sample_size))
    return [group in sampled_groups for group in groups]
