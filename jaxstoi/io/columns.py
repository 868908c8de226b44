"""A table's columns: the reserved names, the selection of audio, and cells read as values."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from jaxstoi.errors import format_option
from jaxstoi.io.cells import (
    find_ambiguous_commas,
    format_count,
    normalize_cell_text,
    normalize_label,
    shorten_text,
)

if TYPE_CHECKING:
    from jaxstoi.metrics.avintell.covariates import Covariate

PATH_COLUMNS = ("degraded", "reference")
WINDOW_COLUMNS = ("window_start", "window_end")
RESERVED_COLUMNS = (*PATH_COLUMNS, *WINDOW_COLUMNS)
ID_COLUMN = "utterance"
LISTENER_COLUMNS, TALKER_COLUMNS = ("listener", "subject", "participant"), ("talker", "speaker")
_MAX_LISTED_ROWS, _MAX_LISTED_COLUMNS = 10, 20  # in a message


def is_result_table(table: pd.DataFrame) -> bool:
    """Return whether `score` or `compare` made `table`."""
    return {"seconds", "speech_seconds", "error"} <= set(table)


def format_columns(columns: Sequence[object]) -> str:
    """Return the first few of `columns` as comma-separated text of bounded length."""
    names = ", ".join(str(column)[:40] for column in columns[:_MAX_LISTED_COLUMNS])
    return f"{names}, and more" if len(columns) > _MAX_LISTED_COLUMNS else names or "none"


def rename_conflicting_columns(table: pd.DataFrame, reserved: Iterable[str]) -> pd.DataFrame:
    """Return `table` with the prefix `manifest_` on each column whose name is `reserved`."""
    reserved, new_names = set(reserved), {}
    for column in table:
        if normalize_cell_text(column) in reserved:
            new_names[column] = f"manifest_{column}"
            while new_names[column] in table:
                new_names[column] = f"manifest_{new_names[column]}"
    return table.rename(columns=new_names)


def _format_column_option(role: str) -> str:
    return format_option(f"columns={{'{role}': NAME}}", f"--column {role}=NAME")


class ColumnSelection(NamedTuple):
    """Which columns of a source hold the degraded audio and its reference."""

    names: Mapping[str, str] = {}  # by role, as the caller gave them
    is_clean_only: bool = False  # if so, the clean speech is selected, in the role `degraded`

    @classmethod
    def parse(
        cls, columns: Mapping[str, str] | None, is_clean_only: bool = False
    ) -> "ColumnSelection":
        """Validate the argument `columns`."""
        if not isinstance(columns or {}, Mapping):
            raise TypeError(
                'columns must be a dictionary, such as {"degraded": "noisy"}; got '
                + type(columns).__name__
            )
        names = {normalize_cell_text(role): str(name) for role, name in (columns or {}).items()}
        for role, name in names.items():
            if role not in PATH_COLUMNS or not name.strip():
                option = format_option("columns", "--column")
                raise ValueError(
                    f"{option} takes degraded=NAME or reference=NAME; got {role}={name}"
                )
        return cls(names, is_clean_only)

    @property
    def main_role(self) -> str:
        return "reference" if self.is_clean_only else "degraded"

    def keep_role(self, role: str) -> "ColumnSelection":
        """Return the selection for a source that has only the audio of `role`."""
        names = {role: self.names[role]} if role in self.names else {}
        return ColumnSelection(names, is_clean_only=role == "reference")

    def with_main_column(self, name: str) -> "ColumnSelection":
        """Return the selection for an input that names its column `name`, unless that is ""."""
        return self._replace(names={**self.names, self.main_role: name}) if name else self

    def select_columns(
        self, source: str, audio_columns: Sequence[Any], columns: Sequence[Any]
    ) -> dict[str, Any]:
        """Return one of `columns` for each role: by default the only one of `audio_columns`."""
        selected = {}
        for role, name in self.names.items():
            similar = [c for c in columns if normalize_cell_text(c) == normalize_cell_text(name)]
            if name not in similar and len(similar) != 1:
                raise ValueError(
                    f"{source} has no column {name!r}; its columns are {format_columns(columns)}"
                )
            selected[role] = name if name in similar else similar[0]
        unused = {c: normalize_cell_text(c) for c in audio_columns if c not in selected.values()}
        if not (self.is_clean_only and selected):
            selected = {role: c for c, role in unused.items() if role in PATH_COLUMNS} | selected
        if self.is_clean_only and selected:
            return {"degraded": selected.get("reference", selected.get("degraded"))}
        candidates = [column for column, name in unused.items() if name not in PATH_COLUMNS]
        if "degraded" in selected or len(candidates) == 1:
            return {"degraded": selected.get("degraded") or candidates[0]} | selected
        advice = f"Name one with {_format_column_option(self.main_role)}"
        if not candidates:
            raise ValueError(
                f"{source} has no `{self.main_role}` column, and no other that holds audio; its "
                f"columns are {format_columns(columns)}. {advice}"
            )
        if not self.is_clean_only:
            advice += f", and any reference with {_format_column_option('reference')}"
        raise ValueError(
            f"{source} has several columns of audio: {format_columns(candidates)}. {advice}"
        )


class ColumnReader(NamedTuple):
    """Reads the columns of `table` by name, in any case, with errors that name the rows."""

    table: pd.DataFrame
    files: Sequence[Any] = ()  # each row's degraded file, if the rows have files

    def _find_column(self, name: str) -> pd.Series | None:
        key = normalize_cell_text(name)
        labels = [label for label in self.table if normalize_cell_text(label) == key]
        if name not in labels and len(labels) > 1:
            raise ValueError(f"there is more than one column named {name!r}: rename or remove one")
        return self.table[name if name in labels else labels[0]] if labels else None

    def has_column(self, name: str) -> bool:
        return self._find_column(name) is not None

    def find_first(self, names: Iterable[str]) -> str | None:
        """Return the first of `names` that is a column, also with the suffix `_id`."""
        candidates = (name + suffix for name in names for suffix in ("", "_id"))
        return next(filter(self.has_column, candidates), None)

    def reject_rows(self, messages: Mapping[int, str]) -> None:
        """Raise if there are `messages`, by row index. The error counts rows from 1."""
        parts = []
        for index in sorted(messages)[:_MAX_LISTED_ROWS]:
            file = f" ({self.files[index]})" if len(self.files) and self.files[index] else ""
            parts.append(f"row {index + 1}{file}: {shorten_text(messages[index])}")
        if len(messages) > _MAX_LISTED_ROWS:
            parts.append(f"and {len(messages) - _MAX_LISTED_ROWS:,} more")
        if parts:
            count = format_count(len(messages), "row")
            raise ValueError(f"{count} cannot be used: {'; '.join(parts)}")

    def read[T](self, name: str, convert: Callable[[Any], T], is_numeric: bool = False) -> list[T]:
        """Return `convert` of each cell of column `name`. It raises ValueError for a bad cell."""
        if (column := self._find_column(name)) is None:
            columns = format_columns(list(self.table))
            raise ValueError(f"the table needs a column {name!r}, and has only these: {columns}")
        cells, values = column.tolist(), []
        messages = {
            index: f"{name} is {text!r}, whose comma could mark decimals or thousands: remove it"
            for index, text in (find_ambiguous_commas(cells) if is_numeric else {}).items()
        }
        for index, cell in enumerate(cells):
            try:
                values.append(convert(cell))
            except ValueError as error:
                messages[index] = str(error)
        self.reject_rows(messages)
        return values

    def read_groups(self, name: str, allow_empty: bool = False) -> np.ndarray:
        """Return each row's label in column `name`, in one of its group's spellings."""
        texts = self.read(name, normalize_cell_text)
        if not allow_empty:
            self.reject_rows({n: f"{name} is empty" for n, text in enumerate(texts) if not text})
        spellings = {normalize_label(text): text for text in sorted(set(texts), reverse=True)}
        return np.array([spellings[normalize_label(text)] for text in texts], object)

    def encode_covariates(self, covariates: Iterable["Covariate"]) -> np.ndarray:
        """Return the columns that `covariates` name as float32, with shape (rows, width)."""
        parts = [self.read(c.name, c.encode_cell, is_numeric=not c.levels) for c in covariates]
        return np.hstack([np.zeros((len(self.table), 0)), *parts], dtype=np.float32)
