"""A parallel map over the utterances of a corpus, in DataLoader worker processes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from fsa_train.common.errors import InputError
from fsa_train.common.progress import track_progress
from fsa_train.corpus.sample_cache import SampleCache, active_sample_cache, use_sample_cache

_ITEMS_PER_TASK = 16


@dataclass
class _MappedDataset(Dataset[Any]):
    """A dataset whose element i is `function(items[i])`, or the `InputError` that it raised."""

    function: Callable[[Any], Any]
    items: Sequence[Any]
    sample_cache: SampleCache | None

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        try:
            with use_sample_cache(self.sample_cache):
                return self.function(self.items[index])
        except InputError as error:  # DataLoader would embed the message in a traceback.
            return error


def map_in_workers[Result](
    function: Callable[[Any], Result], items: Sequence[Any], num_workers: int, title: str
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items` in order, and show a progress bar.

    Args:
        function: The function to apply. It must be picklable if there are workers.
        items: Its arguments.
        num_workers: The number of worker processes, or 0 to run in this process.
        title: The label of the progress bar.

    Raises:
        InputError: `function` raised it.
    """
    loader = DataLoader(
        _MappedDataset(function, items, active_sample_cache.get()),
        batch_size=_ITEMS_PER_TASK,
        num_workers=num_workers,
        collate_fn=list,
        generator=torch.Generator(),  # Otherwise the loader advances the global generator.
    )
    with track_progress(title, len(items)) as advance_progress:
        for results in loader:
            for result in results:
                if isinstance(result, InputError):
                    raise result
                yield result
            advance_progress(len(results))
