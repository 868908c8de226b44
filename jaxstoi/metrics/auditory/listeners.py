"""Conversion of the audiogram and sound-level options to each item's settings."""

import functools
import json
import os
import re
import unicodedata
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxstoi.engine.inputs import validate_leading_shape
from jaxstoi.engine.measure import Measure, Setup
from jaxstoi.errors import format_option
from jaxstoi.io.cells import normalize_label, parse_number
from jaxstoi.io.checksums import hash_arrays
from jaxstoi.metrics.auditory.audiogram import FREQUENCIES, STANDARD_LEVELS, Audiogram
from jaxstoi.metrics.auditory.model import AuditoryParams
from jaxstoi.metrics.options import serialize_key, validate_key, validate_level
from jaxstoi.metrics.registry import FULL_SCALE_DB_SPL, MAX_DB_SPL, SPEECH_DB_SPL

if TYPE_CHECKING:
    from jaxstoi.io.columns import ColumnReader

_CLARITY_FREQUENCIES = (250, 500, 1000, 2000, 3000, 4000, 6000, 8000)
_EAR_COUNT = 2
# Such as "22,5". In "0,5" and "5,0" both numbers are an audiometer's steps, and so two levels.
_DECIMAL_COMMA = re.compile(r"(?<!\d)(?![05],[05])\d+,\d(?!\d)")


def _parse_levels(text: str) -> list[float]:
    """Return the levels in comma-separated `text`. Raise if a comma could mark decimals."""
    if np.isnan(levels := [parse_number(cell) for cell in text.split(",")]).any():
        raise ValueError(
            "audiogram must be levels such as 20,22.5,35,45,55,60, a standard name (N1 to N7, S1 "
            f"to S3), or an existing listeners.json; got {text!r}"
        )
    surplus_count = len(levels) - len(FREQUENCIES)
    has_decimal_commas = len(_DECIMAL_COMMA.findall(text)) >= surplus_count
    has_six_groups = len(text.split(", ")) == len(FREQUENCIES)
    if surplus_count > 0 and (has_decimal_commas or has_six_groups) and "." not in text:
        raise ValueError(
            f"the audiogram {text!r} could be six levels with decimal commas: write decimal "
            "points, as in 22.5. For eight integer levels, put a space after each comma"
        )
    return levels


def _convert_to_audiogram(value: Any) -> Audiogram:
    """Convert `value`: an audiogram, a standard name, levels, their text, or None (normal)."""
    if isinstance(value, Audiogram):
        return value
    if hasattr(value, "levels") and hasattr(value, "frequencies"):  # such as pyclarity's
        return Audiogram(value.levels, value.frequencies)
    if isinstance(value, str):
        if value.strip().upper() in STANDARD_LEVELS:
            return Audiogram.standard(value)
        value = _parse_levels(value)
    if value is None:
        return Audiogram(np.zeros(len(FREQUENCIES)))
    has_eight_levels = (value.shape if hasattr(value, "shape") else np.shape(value))[-1:] == (8,)
    return Audiogram(value, _CLARITY_FREQUENCIES if has_eight_levels else FREQUENCIES)


def _broadcast_levels(
    audiogram: Audiogram | ArrayLike | None, batch_shape: tuple[int, ...]
) -> np.ndarray | jax.Array:
    """Return the levels of `audiogram` with shape (*batch_shape, 6).

    Two audiograms are per ear if only the last axis of `batch_shape` has size 2.
    """
    levels = _convert_to_audiogram(audiogram).at()
    if (
        levels.shape[:-1] == batch_shape[-1:] == (_EAR_COUNT,)
        and _EAR_COUNT not in batch_shape[:-1]
    ):
        levels = levels.reshape((1,) * (len(batch_shape) - 1) + levels.shape)
    validate_leading_shape(
        "the audiogram, without its frequencies,", levels.shape[:-1], batch_shape
    )
    if isinstance(levels, np.ndarray):
        return np.broadcast_to(levels, (*batch_shape, len(FREQUENCIES)))
    return jnp.broadcast_to(levels, (*batch_shape, len(FREQUENCIES)))


def _build_settings(
    full_scale_db_spl: float | jax.Array | None,
    key: jax.Array | None,
    noise: bool,
    limits_db_spl: tuple[float, ...],
) -> AuditoryParams:
    """Return `AuditoryParams`, after validating `full_scale_db_spl` and `key`."""
    if full_scale_db_spl is None:
        raise ValueError(
            "HASPI and HASQI need a sound level, so they cannot be used with "
            + format_option("full_scale_db_spl=None", "--no-threshold-noise")
        )
    return AuditoryParams(
        validate_level(full_scale_db_spl),
        validate_key(key),
        np.float64(bool(noise)),
        np.array(limits_db_spl, float),
    )


def build_array_arguments(
    audiogram: Audiogram | ArrayLike | None,
    full_scale_db_spl: float | jax.Array | None,
    key: jax.Array | None,
    noise: bool,
) -> tuple[AuditoryParams, Callable[..., Any]]:
    """Return `params` and `inputs` of `score_arrays`, from `audiogram` and the other options.

    Arrays have no limits on their sound level.
    """
    settings = _build_settings(full_scale_db_spl, key, noise, (-np.inf, np.inf, np.inf))
    return settings, functools.partial(_broadcast_levels, audiogram)


def _read_listeners(path: Path) -> dict[str, Audiogram]:
    """Return the (left, right) audiograms by listener from Clarity's listeners.json at `path`."""
    name, audiograms = "", {}
    try:
        for name, entry in json.loads(path.read_bytes()).items():
            ear_levels = [entry["audiogram_levels_l"], entry["audiogram_levels_r"]]
            audiograms[name] = Audiogram(ear_levels, entry["audiogram_cfs"])
    except (AttributeError, KeyError, TypeError, json.JSONDecodeError, UnicodeError) as error:
        raise ValueError(
            f"{path} must be in Clarity's listeners.json format, in which each listener has "
            "audiogram_cfs, audiogram_levels_l and audiogram_levels_r "
            f"({type(error).__name__}: {error})"
        ) from error
    except ValueError as error:
        raise ValueError(f"{path}, listener {name}: {error}") from error
    return audiograms


def _normalize_listener_id(cell: object) -> str:
    """Return the key for the ID in `cell`. `Ab` and `AB` differ, but `3` and `3.0` are equal."""
    label = normalize_label(cell)
    if not label or np.isfinite(parse_number(label)):
        return label
    return " ".join(unicodedata.normalize("NFC", str(cell)).split())


def _look_up_listener_levels(audiograms: Mapping[Any, Any], columns: "ColumnReader") -> np.ndarray:
    """Return levels of shape (recordings, ears, 6), by the listener IDs in `columns`.

    `audiograms` maps each ID to an audiogram.
    """
    shape = (_EAR_COUNT, len(FREQUENCIES))
    ids: dict[str, Any] = {}
    for listener in audiograms:
        if (
            duplicate := ids.setdefault(_normalize_listener_id(listener), listener)
        ) is not listener:
            raise ValueError(
                f"audiogram keys {duplicate!r} and {listener!r} have the same ID: rename one"
            )
    levels_by_id = {
        key: np.broadcast_to(_convert_to_audiogram(audiograms[ids[key]]).at(), shape) for key in ids
    }
    column_name = columns.find_first(["listener"]) or "listener"
    labels = columns.read(column_name, _normalize_listener_id)
    # A comparison has rows without a file, for the outputs that are missing.
    is_required = (
        [bool(file) for file in columns.files] if any(columns.files) else [True] * len(labels)
    )
    columns.reject_rows(
        {
            row: f"there is no audiogram for the listener {cell!r}"
            for row, cell in enumerate(columns.read(column_name, str))
            if is_required[row] and labels[row] not in levels_by_id
        }
    )
    return np.array([levels_by_id.get(label, np.zeros(shape)) for label in labels])


def _resolve_recording_levels(audiogram: Any, columns: "ColumnReader") -> np.ndarray:
    """Return levels of shape (recordings, ears, 6) from `audiogram`, for the rows of `columns`."""
    is_file_name = isinstance(audiogram, str) and os.path.isfile(audiogram)  # noqa: PTH113
    if is_file_name or isinstance(audiogram, os.PathLike):
        audiogram = _read_listeners(Path(audiogram))
    if isinstance(audiogram, Mapping):
        return _look_up_listener_levels(audiogram, columns)
    levels = np.asarray(_convert_to_audiogram(audiogram).at())
    recording_count = len(columns.table)
    if levels.shape[:-1] == (_EAR_COUNT,):  # also if there are two recordings
        levels = levels[None]
    elif levels.shape[:-1] == (recording_count,):
        levels = levels[:, None]
    return np.asarray(_broadcast_levels(Audiogram(levels), (recording_count, _EAR_COUNT)))


def build_setup(
    measure: Measure, options: Mapping[str, Any], columns: "ColumnReader | None"
) -> Setup:
    """Return the setup of `measure` for `options`.

    `columns` is None for arrays. Otherwise both signals' sound levels have limits.
    """
    audiogram, key = options.get("audiogram"), options.get("key")
    arguments = options.get("full_scale_db_spl", FULL_SCALE_DB_SPL), key, options.get("noise", True)
    if columns is None:
        settings, inputs = build_array_arguments(audiogram, *arguments)
        return Setup(measure, settings, batch_inputs=inputs)
    settings = _build_settings(*arguments, (*SPEECH_DB_SPL, MAX_DB_SPL))
    levels = _resolve_recording_levels(audiogram, columns)

    def describe_settings() -> dict[str, Any]:
        hashed_levels = levels if np.ptp(levels, axis=0).any() else levels[0]
        return {
            "audiograms": hash_arrays(hashed_levels),
            "full_scale_db_spl": float(settings.full_scale_db_spl),
            "key": serialize_key(key),
        }

    has_inputs_by_ear = not np.array_equal(levels[:, 0], levels[:, 1])
    return Setup(
        measure,
        settings,
        levels if has_inputs_by_ear else levels[:, 0],
        describe_settings,
        has_inputs_by_ear=has_inputs_by_ear,
    )
