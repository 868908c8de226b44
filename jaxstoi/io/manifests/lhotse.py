"""Lhotse's manifests of cuts and of recordings."""

import math
from typing import Any

import numpy as np
import pandas as pd

from jaxstoi.io.addresses import join_channel, make_unsupported_address
from jaxstoi.io.columns import (
    ID_COLUMN,
    RESERVED_COLUMNS,
    WINDOW_COLUMNS,
    rename_conflicting_columns,
)

_PLAIN_CUT_TYPES = ("MonoCut", "MultiCut", "Cut")
_CUT_TYPES = (*_PLAIN_CUT_TYPES, "MixedCut", "PaddingCut")
_SUPERVISION_FIELDS = ("text", "speaker", "language", "gender")
_DURATION_TOLERANCE_SECONDS = 0.001


def is_lhotse_table(rows: pd.DataFrame) -> bool:
    """Return whether `rows` are Lhotse's cuts or recordings."""
    if "id" not in rows or "degraded" in rows:
        return False
    if "type" in rows and str(rows["type"].iloc[0]) in _CUT_TYPES:
        return True
    return {"sources", "sampling_rate"} <= set(rows) and isinstance(rows["sources"].iloc[0], list)


def _get_address(
    recording: dict[str, Any], channels: int | list[int] | None, manifest_path: str
) -> str:
    """Return the address of `channels` of `recording`, which is one ID, a list, or None for all."""
    if transforms := recording.get("transforms"):
        return make_unsupported_address(manifest_path, "+".join(t["name"] for t in transforms))
    if channels is None:
        channels = [channel for source in recording["sources"] for channel in source["channels"]]
    selected = {channels} if isinstance(channels, int) else set(channels)
    source = next((s for s in recording["sources"] if selected <= set(s["channels"])), None)
    if source is None:
        operation = "channels_of_several_files" if len(selected) > 1 else "unlisted_channel"
        return make_unsupported_address(manifest_path, operation)
    if source["type"] == "command":
        return f"{source['source']} |"
    if source["type"] != "file":
        return make_unsupported_address(manifest_path, f"{source['type']}_source")
    if len(selected) == len(source["channels"]):
        return source["source"]
    if len(selected) > 1:
        return make_unsupported_address(manifest_path, "channel_subset")
    return join_channel(source["source"], source["channels"].index(*selected))


def _locate_audio(record: dict[str, Any], manifest_path: str) -> tuple[str, float, float, bool]:
    """Return the address of `record`, its window in seconds, and whether that is the whole file."""
    is_cut = "sources" not in record
    recording = record.get("recording") if is_cut else record
    if is_cut and record["type"] not in _PLAIN_CUT_TYPES:
        return make_unsupported_address(manifest_path, record["type"]), math.nan, math.nan, False
    if not recording:
        return make_unsupported_address(manifest_path, "features_only"), math.nan, math.nan, False
    start, duration = float(record["start"]) if is_cut else 0.0, float(record["duration"])
    if not 0 <= start < start + duration < math.inf:
        raise ValueError(f"start={start:g} and duration={duration:g} are not a window")
    is_whole = not start and abs(duration - recording["duration"]) < _DURATION_TOLERANCE_SECONDS
    channels = record["channel"] if is_cut else record.get("channel_ids")
    return _get_address(recording, channels, manifest_path), start, start + duration, is_whole


def _collect_metadata(record: dict[str, Any]) -> dict[str, Any]:
    """Return the plain `custom` values of the cut `record`, and its supervisions' joined fields."""
    metadata = {k: v for k, v in record.get("custom", {}).items() if not isinstance(v, dict)}
    supervisions = sorted(record.get("supervisions", ()), key=lambda s: s.get("start", 0))
    for field in _SUPERVISION_FIELDS:
        if values := [str(s[field]) for s in supervisions if s.get(field) is not None]:
            metadata[field] = " ".join(values if field == "text" else dict.fromkeys(values))
    return metadata


def convert_rows(rows: pd.DataFrame, manifest_path: str) -> tuple[pd.DataFrame, np.ndarray]:
    """Return `rows` as addresses, windows, IDs and metadata, and which windows are whole files."""
    names, locations, records = list(map(str, rows)), [], []
    for number, cells in enumerate(rows.itertuples(index=False, name=None), 1):
        pairs = zip(names, cells, strict=True)
        record = {name: cell for name, cell in pairs if cell is not None and cell == cell}
        try:
            locations.append((*_locate_audio(record, manifest_path), record["id"]))
            records.append(_collect_metadata(record))
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"row {number} is not a Lhotse cut or recording: {cause}") from error
    table = pd.DataFrame(locations, columns=["degraded", *WINDOW_COLUMNS, "is_whole", ID_COLUMN])
    is_whole = table.pop("is_whole").to_numpy()
    metadata = pd.DataFrame(records, table.index, dtype=object)
    metadata = rename_conflicting_columns(metadata, (*RESERVED_COLUMNS, ID_COLUMN))
    return pd.concat([table.astype({ID_COLUMN: object}), metadata], axis=1), is_whole
