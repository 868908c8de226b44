"""Checksums that tell whether arrays, models or settings have changed since an earlier run."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxstoi.errors import format_option
from jaxstoi.io.cells import shorten_text

# The settings that are checksums, and how a change of each is reported.
_CHECKSUM_CHANGES = {
    "inputs": "the list of inputs",
    "rows": "the rows differ",
    "recordings": "the recordings differ",
}


def hash_arrays(*arrays: np.ndarray | memoryview) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of the bytes of `arrays`."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()[:16]


def hash_model(arrays: Mapping[str, Any], settings: object = None) -> str:
    """Return `hash_arrays` of a model's JSON `settings` and its `arrays` in float32."""
    weights = (np.asarray(arrays[name], "<f4") for name in sorted(arrays))
    return hash_arrays(memoryview(json.dumps(settings).encode()), *weights)


def validate_same_settings(
    path: Path, saved: Mapping[str, Any], current: Mapping[str, Any]
) -> None:
    """Raise if one of the `current` JSON values differs from that `saved` by the run at `path`."""
    changes = [
        _CHECKSUM_CHANGES[name]
        if name in _CHECKSUM_CHANGES and isinstance(value, str)
        else f"{name} was {shorten_text(str(saved.get(name)))}, now {shorten_text(str(value))}"
        for name, value in current.items()
        if saved.get(name) != value
    ]
    if changes:
        raise ValueError(
            f"cannot resume: {path} was begun with other settings ({'; '.join(changes)}). Repeat "
            f"the first call, or start again with {format_option('overwrite=True')} in place of "
            f"{format_option('resume=True')}"
        )
