"""One set of pairs in every storage format, each written by that format's library.

Each `write_` function reads clean/ and noisy/ in `directory`, and returns the arguments of `score`.
"""

import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

SIDES = ("noisy", "clean")
PAIR = {"degraded": "noisy", "reference": "clean"}
_SEGMENTS_PER_RECORDING = 50


def _list_files(directory: Path, side: str = "noisy") -> list[Path]:
    return sorted((directory / side).iterdir())


def _build_arguments(noisy: Path, clean: Path) -> dict[str, Any]:
    return {"degraded": str(noisy), "reference": str(clean)}


def write_directories(directory: Path) -> dict[str, Any]:
    return _build_arguments(*(directory / side for side in SIDES))


def write_path_lists(directory: Path) -> dict[str, Any]:
    for side in SIDES:
        lines = (f"{side}/{file.name}\n" for file in _list_files(directory, side))
        (directory / f"{side}.txt").write_text("".join(lines))
    return _build_arguments(*(directory / f"{side}.txt" for side in SIDES))


def write_kaldi_archives(directory: Path) -> dict[str, Any]:
    import kaldiio

    for side, writer in zip(SIDES, (None, "soundfile"), strict=True):
        (output_directory := directory / f"ark_{side}").mkdir()
        with kaldiio.WriteHelper(
            f"ark,scp:{output_directory}/wav.ark,{output_directory}/wav.scp", write_function=writer
        ) as write:
            for file in _list_files(directory, side):
                write(file.stem, soundfile.read(file, dtype="int16")[::-1])
    return _build_arguments(*(directory / f"ark_{side}" for side in SIDES))


def join_recordings(directory: Path, side: str) -> list[tuple[str, Path, float, float]]:
    """Concatenate the files of `side`. Return each one's name, recording, offset and duration."""
    (output_directory := directory / f"long_{side}").mkdir(exist_ok=True)
    files, segments = _list_files(directory, side), []
    for first_index in range(0, len(files), _SEGMENTS_PER_RECORDING):
        segment_files = files[first_index : first_index + _SEGMENTS_PER_RECORDING]
        path = output_directory / f"talk{first_index}{files[0].suffix}"
        signals, (rate, *_) = zip(
            *(soundfile.read(f, dtype="int16") for f in segment_files), strict=True
        )
        soundfile.write(path, np.concatenate(signals), rate)
        edges = np.cumsum([0, *map(len, signals)]) / rate
        segments += zip(
            [f.stem for f in segment_files],
            [path] * len(segment_files),
            edges,
            np.diff(edges),
            strict=False,
        )
    return segments


def write_kaldi_segments(directory: Path) -> dict[str, Any]:
    for side in SIDES:
        (output_directory := directory / f"kaldi_{side}").mkdir()
        segments = join_recordings(directory, side)
        (output_directory / "wav.scp").write_text(
            "".join({f"{p.stem} {p}\n": 0 for _, p, _, _ in segments})
        )
        lines = (
            f"{name} {p.stem} {start} {start + duration}\n" for name, p, start, duration in segments
        )
        (output_directory / "segments").write_text("".join(lines))
    return _build_arguments(*(directory / f"kaldi_{side}" for side in SIDES))


def write_nemo_manifest(directory: Path) -> dict[str, Any]:
    join_recordings(directory, "clean")
    rows = (
        {"audio_filepath": str(path.relative_to(directory)), "offset": start, "duration": duration}
        for _, path, start, duration in join_recordings(directory, "noisy")
    )
    (directory / "nemo.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return _build_arguments(directory / "nemo.json", directory / "long_clean")


def write_tar_shards(
    directory: Path, suffix: str = "tar", rows_per_shard: int = 500
) -> dict[str, Any]:
    import webdataset

    files = _list_files(directory)
    (output_directory := directory / suffix).mkdir()
    with webdataset.ShardWriter(
        f"{output_directory}/pairs-%04d.{suffix}", rows_per_shard, verbose=0
    ) as shards:
        for index, file in enumerate(files):
            pair = {s + file.suffix: (directory / s / file.name).read_bytes() for s in SIDES}
            shards.write({"__key__": file.stem, "json": {"number": index}, **pair})
    last_shard_index = (len(files) - 1) // rows_per_shard
    return {
        "degraded": f"{output_directory}/pairs-{{0000..{last_shard_index:04}}}.{suffix}",
        "columns": PAIR,
    }


def write_zip_files(directory: Path) -> dict[str, Any]:
    return _build_arguments(
        *(Path(shutil.make_archive(f"{directory / s}", "zip", directory, s)) for s in SIDES)
    )


def write_parquet_shards(
    directory: Path,
    name: str = "parquet",
    rows_per_shard: int = 500,
    row_group_size: int | None = None,
) -> dict[str, Any]:
    """Write Parquet shards. If `row_group_size` is None, `datasets` chooses it."""
    import datasets

    datasets.disable_progress_bars()
    files = _list_files(directory)
    for first_index in range(0, len(files), rows_per_shard):
        shard_files = files[first_index : first_index + rows_per_shard]
        cells = {
            side: [
                {"bytes": (directory / side / f.name).read_bytes(), "path": f.name}
                for f in shard_files
            ]
            for side in SIDES
        }
        shard = datasets.Dataset.from_dict(
            {**cells, "number": range(first_index, first_index + len(shard_files))}
        )
        for side in SIDES:
            shard = shard.cast_column(side, datasets.Audio())
        (directory / name).mkdir(exist_ok=True)
        shard.to_parquet(
            directory / name / f"train-{first_index // rows_per_shard:05}.parquet", row_group_size
        )
    return {"degraded": str(directory / name), "columns": PAIR}


FORMS: dict[str, Callable[[Path], dict[str, Any]]] = {
    "Folders": write_directories,
    "Lists of paths": write_path_lists,
    "Kaldi, in archives": write_kaldi_archives,
    "Kaldi, with segments": write_kaldi_segments,
    "NeMo, with offsets": write_nemo_manifest,
    "Tar shards": write_tar_shards,
    "Tar shards with gzip": partial(write_tar_shards, suffix="tar.gz"),
    "Zip files": write_zip_files,
    "Parquet shards": write_parquet_shards,
    "Parquet, row groups of 100": partial(
        write_parquet_shards, name="small_groups", row_group_size=100
    ),
}
