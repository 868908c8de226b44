"""The types of preprocessing: recordings and options in, and plans of items to score out."""

import dataclasses
import math
import numbers
import zlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

import numpy as np

from jaxstoi.engine.audio import Audio
from jaxstoi.engine.measure import Role
from jaxstoi.errors import AudioError, format_option
from jaxstoi.io.addresses import Span
from jaxstoi.io.audio.refs import AudioRef

if TYPE_CHECKING:
    import pandas as pd

Align = Literal["auto", "always", "never"]
MIN_WINDOW_SECONDS, MIN_HOP_SECONDS = 1.0, 0.01
MAX_UNCOVERED_SECONDS = 0.1  # an output may lack this much, as framing and latency cause

# An item has the degraded signal alone, one channel of the pair, or both ears of the pair. In a
# padded item, the part of the reference that the output lacks is silence.
BINAURAL, PADDED_SUFFIX = "binaural", "_padded"
ITEM_KINDS = ("degraded", "reference", BINAURAL, "reference_padded", "binaural_padded")
# One channel of one row of the table. The row has the scores of its better channel.
CHANNEL_RECORD_DTYPE = np.dtype(
    [
        ("recording_index", int),
        ("stamp", np.int64),  # of the recording's files, before they were read
        ("is_first", bool),  # whether it is the first channel of its row
        ("is_probe", bool),  # whether the output failed, and the reference is paired with itself
        ("error_index", int),  # in `Plan.errors`, or -1
        *((name, float) for name in ("window_start", "window_end", "seconds", "channel")),
        *((name, float) for name in ("lag_ms", "drift_ppm", "suspected_lag_ms")),
        *((name, float) for name in ("coverage", "reference_rate", "reference_seconds")),
        *((kind, int) for kind in ITEM_KINDS),  # the index of that item, or -1
    ]
)
DEFAULT_RECORD = {
    name: {"i": -1, "f": math.nan, "b": name == "is_first"}[CHANNEL_RECORD_DTYPE[name].kind]
    for name in CHANNEL_RECORD_DTYPE.names or ()
}


def is_incomplete(coverage: "float | pd.Series", seconds: "float | pd.Series") -> Any:
    """Return whether an output of `seconds` with this `coverage` lacks enough for it to count."""
    return seconds * (1 - coverage) > MAX_UNCOVERED_SECONDS * coverage


@dataclasses.dataclass(frozen=True)
class PreprocessingOptions:
    """Which channels, lags and windows of a recording are scored."""

    activity_roles: tuple[Role, ...]  # the signals in which the metrics detect speech
    has_references: bool = False  # if no metric uses them, they still give the coverage
    channel: int | None = None
    align: Align = "auto"
    window: float | None = None
    hop: float | None = None  # from one window's start to the next; by default the window
    sources: tuple[str, ...] = ()  # of a separation task, in which a recording has a row for each
    is_binaural: bool = False  # whether some metric takes both ears at once
    is_per_ear: bool = False  # whether the listener's ears differ, so that each hears a mono file
    has_files: bool = False  # whether the recordings are not arrays in memory

    @property
    def uses_reference(self) -> bool:
        return "reference" in self.activity_roles

    @property
    def scores_whole_channels(self) -> bool:
        """Whether a mono recording is one item, and one row of the table."""
        return not (self.window or self.sources or self.is_binaural or self.is_per_ear)

    @property
    def checks_alignment(self) -> bool:
        """Whether equally long pairs are tested for a lag, and shifted if they have one."""
        return self.uses_reference and self.align == "auto"

    @property
    def reports_lags(self) -> bool:
        """Whether pairs are tested for a lag that is only reported."""
        return self.uses_reference and self.align == "never" and self.has_files

    def __post_init__(self) -> None:
        window, hop, sources = map(format_option, ("window", "hop", "sources"))
        if self.align not in get_args(Align):
            raise ValueError(f"align must be auto, always or never; got {self.align!r}")
        is_index = isinstance(self.channel, numbers.Integral) and self.channel >= 0
        if self.channel is not None and not is_index:
            raise ValueError(f"channels are numbered from 0; got {self.channel!r}")
        if self.window is not None and not MIN_WINDOW_SECONDS <= self.window < math.inf:
            raise ValueError(
                f"{window} must be at least {MIN_WINDOW_SECONDS:g} s; got {self.window}"
            )
        if self.hop is not None and not MIN_HOP_SECONDS <= self.hop <= (self.window or 0):
            limits = f"from {MIN_HOP_SECONDS:g} s to its length"
            raise ValueError(f"{hop} needs a {window}, and runs {limits}; got {self.hop}")
        if self.sources and self.window is not None:
            raise ValueError(f"{sources} and {window} cannot be used together")
        if self.sources and not self.uses_reference:
            reference = format_option("reference")
            raise ValueError(
                f"{sources} needs references ({reference}), and a metric that uses them"
            )


class Recording(NamedTuple):
    """One row of a `RecordingTable`. In a separation task each side may have a file per source."""

    recording_index: int
    outputs: tuple[AudioRef, ...]
    references: tuple[AudioRef, ...]
    window: Span | None  # that a manifest names, in seconds
    error: AudioError | None  # why pairing left it without a reference, or without an output

    def get_signatures(self) -> list[tuple[Any, ...]]:
        signatures = (ref.get_signature() for ref in (*self.outputs, *self.references))
        return [(0, 0, 0), *filter(None, signatures)]

    def compute_stamp(self) -> int:
        """Return a checksum that changes if one of the files does."""
        return zlib.crc32(repr(self.get_signatures()).encode())


class Plan(NamedTuple):
    """The channel records of some whole recordings, in order, and the items that they need."""

    records: np.ndarray  # of `CHANNEL_RECORD_DTYPE`
    signals: Mapping[Role, Sequence[Any]]  # each item's `Audio`; its reference may be None
    errors: Sequence[Mapping[str, AudioError]] = ()  # each gives, by kind, why an item is absent

    def get_item(self, index: int) -> dict[Role, Audio]:
        """Return the signals of the item `index`, or none for -1."""
        columns = self.signals.items() if index >= 0 else ()
        return {role: column[index] for role, column in columns if column[index]}
