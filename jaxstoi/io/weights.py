"""The one reader and writer of model files: safetensors, with a kind, version and checksum."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jaxstoi.engine.audio import allocate_aligned
from jaxstoi.io.atomic import write_atomically

FORMAT_VERSION = 2  # version 1 had no checksum

StrPath = str | os.PathLike[str]


def _compute_checksum(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> str:
    digest = hashlib.sha256(metadata.get("settings", "").encode())
    for name in sorted(arrays):
        digest.update(name.encode() + arrays[name].tobytes())
    return digest.hexdigest()


def save_weights(
    path: StrPath, kind: str, arrays: Mapping[str, Any], settings: Mapping[str, Any] | None = None
) -> None:
    """Write `arrays` and JSON `settings` to a model file of this `kind`, atomically."""
    tensors = {name: np.array(array, order="C") for name, array in arrays.items()}
    metadata = {"kind": kind, "format_version": str(FORMAT_VERSION)}
    metadata |= {"settings": json.dumps(settings)} if settings else {}
    content = safetensors.numpy.save(
        tensors, metadata | {"sha256": _compute_checksum(tensors, metadata)}
    )
    with write_atomically(Path(path)) as temporary_file:
        temporary_file.write_bytes(content)


@contextlib.contextmanager
def _open_file(path: StrPath) -> Iterator[tuple[Any, dict[str, str]]]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"no such model file: {path}")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file, file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a readable safetensors file: {error}") from error


def _copy_aligned(array: np.ndarray) -> np.ndarray:
    """Return a copy of `array` that XLA reads in place, and does not copy again in each call."""
    aligned = allocate_aligned(array.shape, array.dtype)
    aligned[...] = array
    return aligned


def read_kind(path: StrPath) -> str | None:
    with _open_file(path) as (_, metadata):
        return metadata.get("kind")


def read_settings(path: StrPath) -> Any:
    with _open_file(path) as (_, metadata):
        return json.loads(metadata.get("settings", "{}"))


def load_weights(path: StrPath, kind: str) -> dict[str, np.ndarray]:
    """Return the arrays of the model file at `path`, which must be of this `kind`."""
    with _open_file(path) as (file, metadata):
        actual_kind, version = metadata.get("kind"), metadata.get("format_version")
        if actual_kind != kind:
            raise ValueError(f"{path} is not a jaxstoi {kind} file: its kind is {actual_kind!r}")
        if version not in ("1", "2"):
            raise ValueError(
                f"{path} has format version {version}, and this release reads up to version "
                f"{FORMAT_VERSION}: upgrade jaxstoi"
            )
        arrays = {name: _copy_aligned(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118
    if version != "1" and metadata.get("sha256") != _compute_checksum(arrays, metadata):
        raise ValueError(
            f"{path} is damaged: its content does not match its checksum. Copy or make the file "
            "again"
        )
    return arrays
