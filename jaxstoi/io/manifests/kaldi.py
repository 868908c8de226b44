"""Kaldi's data directories: `wav.scp`, and beside it perhaps `segments`, `text` and `utt2spk`."""

import math
import os
import re
from pathlib import Path

import pandas as pd

from jaxstoi.io.addresses import NO_END, get_file_path, is_command, join_channel
from jaxstoi.io.cells import parse_number
from jaxstoi.io.columns import ID_COLUMN, RESERVED_COLUMNS, WINDOW_COLUMNS
from jaxstoi.io.manifests.reading import prefix_errors, read_lines
from jaxstoi.io.manifests.tables import Manifest, resolve_base_directory

RECORDINGS_FILE = "wav.scp"
_RATE_AND_PATH = re.compile(r"[1-9]\d{3,5}\s+(.+)")


def find_file(directory: str | Path, name: str) -> Path | None:
    """Return the file `name` in `directory`, or else its copy that is compressed with gzip."""
    return next(filter(Path.is_file, (Path(directory, name), Path(directory, f"{name}.gz"))), None)


def _read_mapping(path: Path) -> dict[str, str]:
    """Return the rest of each line of `path` by its first word."""
    mapping = {}
    for number, line in read_lines(str(path)):
        key, *rest = line.split(maxsplit=1)
        if key in mapping:
            raise ValueError(f"{path}, line {number}: {key} is there a second time: remove one")
        mapping[key] = "".join(rest)
    return mapping


def _remove_sample_rate(entry: str, directory: Path) -> str:
    """Return the path in an `entry` of the form `RATE PATH`, unless a file has that whole name."""
    match = _RATE_AND_PATH.fullmatch(entry)
    if not match or is_command(entry):
        return entry
    path = get_file_path(entry)
    return entry if os.path.lexists(path) or os.path.lexists(directory / path) else match[1]


def _parse_segment(key: str, line: str, recordings: dict[str, str]) -> tuple[str, float, float]:
    recording, *fields = line.split() or [""]
    start, stop = map(parse_number, fields[:2]) if len(fields) in (2, 3) else (math.nan, math.nan)
    stop = NO_END if stop == -1 else stop
    if not 0 <= start < stop <= NO_END:
        raise ValueError(f"{key} needs a recording, a start and a later end in seconds: {line!r}")
    if fields[2:] and not fields[2].isdecimal():
        raise ValueError(f"the channel of {key} must be an integer from 0; got {fields[2]!r}")
    if recording not in recordings:
        raise ValueError(f"the recording {recording} of {key} is not listed in wav.scp: add it")
    return join_channel(recordings[recording], int(fields[2]) if fields[2:] else None), start, stop


def read_kaldi(path: Path) -> Manifest:
    """Read the script file `path`. As in Kaldi, relative paths start at the working directory."""
    parent, is_main_script = path.parent, path.name.removesuffix(".gz") == RECORDINGS_FILE
    recordings = {key: _remove_sample_rate(e, parent) for key, e in _read_mapping(path).items()}
    segments_path = find_file(parent, "segments")
    segments = _read_mapping(segments_path) if segments_path else {}
    # Another script file may list the utterances themselves.
    lists_recordings = is_main_script or not segments.keys() & recordings.keys()
    if lists_recordings and any(
        line.split()[0] in recordings for line in segments.values() if line
    ):
        with prefix_errors(str(segments_path)):
            cells = [_parse_segment(*segment, recordings) for segment in segments.items()]
        rows, keys = pd.DataFrame(cells, columns=["degraded", *WINDOW_COLUMNS]), list(segments)
    elif is_main_script and segments:
        raise ValueError(
            f"{segments_path} names none of the recordings in {path}: use the same IDs"
        )
    else:
        rows, keys = pd.DataFrame({"degraded": list(recordings.values())}), list(recordings)
    if rows.empty:
        raise ValueError(f"{path} lists no recordings")
    rows[ID_COLUMN] = pd.Series(keys, dtype=object)
    for stem in (*sorted({f.name.removesuffix(".gz") for f in parent.glob("utt2*")}), "text"):
        name, file = (
            "speaker" if stem == "utt2spk" else stem.removeprefix("utt2"),
            find_file(parent, stem),
        )
        if file and name.isidentifier() and name not in (*RESERVED_COLUMNS, ID_COLUMN):
            mapping = _read_mapping(file)
            rows[name] = pd.Series([mapping.get(key, "") for key in keys], dtype=object)
    directory = resolve_base_directory(recordings.values(), "", str(parent))
    return Manifest(rows, directory, is_text=True, has_ids=True)
