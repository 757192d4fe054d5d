"""Detection of the copies of an utterance, so that they stay in one split and are perturbed once.

A copy is a cut that shares audio with another, or was derived from it by a change of speed, by
reverberation or by added noise. A link is the pair of indices of two copies. A cut's origin is the
id of the utterance that it was derived from.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from lhotse.cut import Cut

from fsa_train.corpus.overlaps import Source, find_overlaps, get_speed_factor
from fsa_train.corpus.split import (
    AUDIO_GROUP_FIELD,
    COPY_OF_FIELD,
    get_field,
    parse_speed_factors,
    strip_speed_affixes,
)
from fsa_train.corpus.tracks import get_speech_cut

_MIN_SPEED_RATIO = 1.02  # Copies whose durations differ by a larger factor differ in speed.

type Link = tuple[int, int]  # The indices of two cuts.


def find_equal_key_links(keys: Iterable[Hashable]) -> Iterator[Link]:
    """Link each index to the first index with the same key. Empty keys are not linked."""
    first_indices: dict[Hashable, int] = {}
    for index, key in enumerate(keys):
        if key and first_indices.setdefault(key, index) != index:
            yield first_indices[key], index


def find_components(node_count: int, links: Iterable[Link]) -> list[int]:
    """Return the lowest index in the connected component of each of `node_count` indices.

    The components are those of the undirected graph whose edges are `links`, found by union-find.
    """
    parents = list(range(node_count))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for link in links:
        low, high = sorted(map(find_root, link))
        parents[high] = low
    return list(map(find_root, range(node_count)))


def _get_origin(cut: Cut) -> str:
    """Return the id of the utterance that the cut was derived from, or else the cut's id."""
    return strip_speed_affixes(get_field(cut, COPY_OF_FIELD) or cut.id)


def find_copy_links(cuts: Sequence[Cut]) -> list[Link]:
    """Return links between the cuts that are copies by id, field or file, without reading audio."""
    return [
        *find_equal_key_links(map(_get_origin, cuts)),
        *find_equal_key_links(get_field(cut, AUDIO_GROUP_FIELD) for cut in cuts),
        *find_overlaps(cuts, {}),
    ]


def find_duplicate_links(
    cuts: Sequence[Cut], digests: Mapping[str, bytes], source_digests: Mapping[Source, bytes]
) -> list[Link]:
    """Return links between the cuts whose samples are equal or overlap, even in different files.

    Args:
        cuts: One corpus.
        digests: The digest of each cut by id, from `validate_audio`.
        source_digests: The digest of each source, from `hash_segmented_sources`.
    """
    overlaps = find_overlaps(cuts, source_digests) if source_digests else []
    return [*find_equal_key_links(digests[cut.id] for cut in cuts), *overlaps]


def assign_audio_groups(cuts: Sequence[Cut], links: Sequence[Link]) -> None:
    """Set `AUDIO_GROUP_FIELD` on the linked cuts, so that `find_copy_links` links them too."""
    components = find_components(len(cuts), links)
    for index in set(itertools.chain.from_iterable(links)):
        group_field = {AUDIO_GROUP_FIELD: cuts[components[index]].id}
        supervision = get_speech_cut(cuts[index]).supervisions[0]
        supervision.custom = (supervision.custom or {}) | group_field


def find_leaks(
    train_cuts: Sequence[Cut],
    held_out_cuts: Sequence[Cut],
    train_digests: Mapping[str, bytes],
    held_out_digests: Mapping[str, bytes],
    source_digests: Mapping[Source, bytes],
) -> dict[str, str]:
    """Find the training utterances that are copies of utterances in another split.

    Args:
        train_cuts: The training split.
        held_out_cuts: The dev or test split.
        train_digests: The digests of `train_cuts` by id, from `validate_audio`.
        held_out_digests: The digests of `held_out_cuts` by id.
        source_digests: The digest of each source, from `hash_segmented_sources`.

    Returns:
        A mapping from the id of each such training cut to the id of the held-out cut.
    """
    id_by_digest = {digest: cut_id for cut_id, digest in held_out_digests.items() if digest}
    leaks = {
        cut_id: id_by_digest[digest]
        for cut_id, digest in train_digests.items()
        if digest in id_by_digest
    }
    train_count = len(train_cuts)
    for link in find_overlaps([*train_cuts, *held_out_cuts], source_digests):
        low, high = sorted(link)
        if low < train_count <= high:
            leaks.setdefault(train_cuts[low].id, held_out_cuts[high - train_count].id)

    # Unrelated corpora may use the same ids, so a derived copy must also have the same text.
    cut_by_origin = {(_get_origin(cut), cut.supervisions[0].text): cut for cut in held_out_cuts}
    origins = [_get_origin(cut) for cut in train_cuts]
    for cut, origin in zip(train_cuts, origins, strict=True):
        held_out_cut = cut_by_origin.get((origin, cut.supervisions[0].text))
        if held_out_cut is not None and not origin == cut.id == held_out_cut.id:
            leaks.setdefault(cut.id, held_out_cut.id)

    # Every training cut that has the origin of a leaked cut is a leak too.
    leak_by_origin = {_get_origin(cut): leaks[cut.id] for cut in train_cuts if cut.id in leaks}
    return {
        cut.id: leaks.get(cut.id, leak_by_origin[origin])
        for cut, origin in zip(train_cuts, origins, strict=True)
        if origin in leak_by_origin
    }


def find_speed_perturbed(cuts: Sequence[Cut]) -> set[str]:
    """Return the ids of the cuts that are copies at another speed, or that have such copies."""
    durations_by_utterance = defaultdict(list)
    perturbed_origins = set()
    for cut in cuts:
        durations_by_utterance[_get_origin(cut), cut.supervisions[0].text].append(cut.duration)
        if any(factor != 1 for factor in (*parse_speed_factors(cut.id), get_speed_factor(cut))):
            perturbed_origins.add(_get_origin(cut))
    # `utt2uniq` also links reverberated and noisy copies, which keep their duration.
    for (origin, _), durations in durations_by_utterance.items():
        if max(durations) > _MIN_SPEED_RATIO * min(durations):
            perturbed_origins.add(origin)
    return {cut.id for cut in cuts if _get_origin(cut) in perturbed_origins}
