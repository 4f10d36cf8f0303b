"""The settings that say which problems to read."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any

from pydantic import field_validator

from qarl.data.sources import Source
from qarl.settings import Incidental, Settings


class DataSettings(Settings):
    data: list[Any] = []  # noqa: RUF012
    """Required. The problems to train on: files, hub data sets as OWNER/NAME:CONFIG:SPLIT, or `arithmetic`."""
    eval_data: Annotated[list[Any], Incidental] = []  # noqa: RUF012
    """The problems to evaluate on, each set apart. `held-out` is a part of --data; `arithmetic` is its test split."""
    prompt_column: list[str] = []  # noqa: RUF012
    """The column that holds the prompt, when it cannot be inferred. Several are joined, a line each."""
    answer_column: str | None = None
    """The column that holds the answer, when it cannot be inferred. COLUMN.FIELD names a field inside one."""
    response_column: str | None = None
    """For --objective sft: the column of the messages or worked solutions to learn, when it cannot be inferred."""

    @field_validator("data", "eval_data", mode="before")
    @classmethod
    def _as_sources(cls, value: Any) -> list[Source]:
        if value is None:
            return []
        # A list of rows is one source.
        several = isinstance(value, list | tuple) and not any(map(_is_row, value))
        sources: list[Source] = []
        for source in value if several else [value]:
            if not isinstance(source, os.PathLike | Iterable):
                raise ValueError("give a path, a hub name, a Dataset or a list of dicts")
            if isinstance(source, os.PathLike):
                source = os.fspath(source)
            sources.append(list(source) if isinstance(source, Iterator) else source)
        return sources

    @field_validator("prompt_column", mode="before")
    @classmethod
    def _as_columns(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value or []


def _is_row(value: Any) -> bool:
    """A DatasetDict is a mapping too, but its values are Datasets."""
    if not isinstance(value, Mapping):
        return False
    return not any(hasattr(item, "features") for item in value.values())
