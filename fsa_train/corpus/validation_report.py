"""A collector for the errors in a corpus, so that one message can list all of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from fsa_train.common.errors import InputError


@dataclass
class ValidationReport:
    """The results of validating one or more corpora.

    Attributes:
        errors: Messages about faults that stop a run.
        warnings: Messages about faults that do not.
    """

    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @contextmanager
    def catch_errors(self, location: object = None) -> Iterator[None]:
        """Record an `InputError` from the block, prefixed with any `location`, and suppress it."""
        try:
            yield
        except InputError as error:
            self.errors.append(f"{location}: {error}" if location else str(error))

    def raise_errors(self) -> None:
        """Raise one `InputError` that lists each distinct error, if there are any."""
        errors = list(dict.fromkeys(self.errors))
        if errors:
            heading = f"{len(errors)} problems:\n" if len(errors) > 1 else ""
            raise InputError(heading + "\n".join(errors))
