"""`inspect`: one picture of a recording or of a speech model."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxstoi.corpus.preprocessing.plans import Align
from jaxstoi.dsp.frames import HOP
from jaxstoi.dsp.resample import RATE
from jaxstoi.dsp.segments import SEGMENT_FRAMES
from jaxstoi.evaluation.recording_figure import draw_recording
from jaxstoi.io.figures import BAND_TICKS, create_figure
from jaxstoi.metrics.stoi.speech_model import SpeechModel

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from numpy.typing import ArrayLike

    from jaxstoi.io.weights import StrPath

_MAX_COMPONENTS = 6


def _draw_model(model: SpeechModel) -> "Figure":
    """Draw figs. 2 and 3 of the NI-STOI paper for `model`."""
    components = np.asarray(model.components)[:_MAX_COMPONENTS]
    column_count, row_count = min(len(components), 3), -(-len(components) // 3)
    figure = create_figure(4 + 2.8 * column_count, 1 + 2.3 * row_count)
    grid = figure.add_gridspec(1, 2, width_ratios=[4, 2.8 * column_count])
    left, right = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    percentages, curve = (
        100 * np.cumsum(model.eigenvalues) / np.sum(model.eigenvalues),
        left.subplots(),
    )
    curve.semilogx(np.arange(1, percentages.size + 1), percentages, ".-", ms=3)
    curve.set(
        xlabel="components",
        ylabel="% of the eigenvalue sum",
        title=f"The first holds {percentages[0]:.1f}%",
    )
    curve.grid(alpha=0.3)
    edges = (np.arange(SEGMENT_FRAMES + 1) - SEGMENT_FRAMES / 2 - 0.5) * RATE / HOP / SEGMENT_FRAMES
    for index, component in enumerate(components, 1):
        panel, limit = right.add_subplot(row_count, column_count, index), np.abs(component).max()
        panel.pcolormesh(
            edges,
            np.arange(16) - 0.5,
            np.fft.fftshift(component, -1),
            cmap="RdBu_r",
            vmin=-limit,
            vmax=limit,
        )
        panel.set_yticks(list(BAND_TICKS), list(BAND_TICKS.values()))
        panel.set_title(f"component {index}", size="medium")
    right.supxlabel("modulation in Hz (red: positive)", size="medium")
    right.supylabel("band in Hz", size="medium")
    return figure


def inspect(
    subject: "ArrayLike | StrPath | SpeechModel",
    *,
    reference: "ArrayLike | StrPath | None" = None,
    sample_rate: float | None = None,
    model: Any = None,
    channel: int | None = None,
    align: Align = "auto",
) -> "Figure":
    """Draw one recording, or a speech model.

    Args:
        subject: An audio file or a 1-D array; or a `SpeechModel`, or its `.safetensors` file.
        reference: The clean speech, which adds STOI and ESTOI to NI-STOI and predicted STOI.
        sample_rate: Of arrays, in Hz.
        model: A `SpeechModel`, a `StoiPredictor`, or a list of both, to replace the packaged ones.
        channel: As for `score`.
        align: As for `score`.

    Returns:
        A Matplotlib figure.

    Raises:
        ValueError: If `subject` is not exactly one recording or has no score, or if it is a speech
            model and `reference` is not None.

    Example:
        >>> inspect(SpeechModel.default()).axes[0].get_xlabel()
        'components'
    """
    if isinstance(subject, str | os.PathLike) and Path(subject).suffix.lower() == ".safetensors":
        subject = SpeechModel.load(subject)
    if not isinstance(subject, SpeechModel):
        return draw_recording(subject, reference, sample_rate, model, channel, align)
    if reference is not None:
        raise ValueError("reference must be None if subject is a speech model")
    return _draw_model(subject)
