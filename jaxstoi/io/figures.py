"""Creating and saving figures. Matplotlib is imported only when one is drawn."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from jaxstoi.io.atomic import write_atomically
from jaxstoi.io.cells import escape_unprintable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SUFFIXES = (".png", ".pdf", ".svg")
BAND_TICKS = {band: f"{150 * 2 ** (band / 3):.0f}" for band in range(0, 15, 3)}  # centres in Hz
_MAX_LABEL_LENGTH = 60


def create_figure(width: float, height: float) -> "Figure":
    """Return a figure of `width` by `height` inches, which needs neither a display nor pyplot."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def escape_label(text: object) -> str:
    """Return a user's `text` as a short label, in which nothing is parsed as mathtext."""
    label = escape_unprintable(text)
    return (
        label if len(label) <= _MAX_LABEL_LENGTH else f"…{label[1 - _MAX_LABEL_LENGTH :]}"
    ).replace("$", r"\$")


def save_figure(figure: "Figure", path: Path) -> None:
    """Write `figure` to `path` atomically, in the format of its suffix."""
    with write_atomically(path) as temporary_file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # it is drawn as a box
        figure.savefig(temporary_file, dpi=120)
