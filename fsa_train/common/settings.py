"""The base class of every table of settings in a recipe."""

from pathlib import Path
from typing import Annotated, Any

import pydantic

type AbsolutePath = Annotated[
    Path, pydantic.AfterValidator(lambda path: path.expanduser().resolve())
]


class Settings(pydantic.BaseModel, extra="forbid", allow_inf_nan=False):
    """A table of settings that rejects unknown keys and non-finite numbers."""

    @classmethod
    def list_known_keys(cls, prefix: str = "") -> list[str]:
        """Return the dotted key of every setting and nested table, each preceded by `prefix`."""
        keys = []
        for name, field in cls.model_fields.items():
            annotation: Any = field.annotation
            keys.append(prefix + name)
            if isinstance(annotation, type) and issubclass(annotation, Settings):
                keys += annotation.list_known_keys(f"{prefix}{name}.")
        return keys
