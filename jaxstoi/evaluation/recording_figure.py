"""A figure of a recording: its spectrogram, its silent frames, and its scores."""

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxstoi.corpus.loading import load_recordings
from jaxstoi.corpus.pipeline import run_pipeline
from jaxstoi.corpus.preprocessing.plans import Align
from jaxstoi.corpus.settings import resolve_settings
from jaxstoi.dsp.envelopes import BAND_COUNT
from jaxstoi.dsp.frames import HOP
from jaxstoi.dsp.resample import RATE
from jaxstoi.engine.audio import Audio, convert_to_float, split_into_windows
from jaxstoi.engine.devices import get_local_layout
from jaxstoi.io.figures import BAND_TICKS, create_figure, escape_label
from jaxstoi.metrics.registry import WORST_STRETCH
from jaxstoi.metrics.stoi.blockwise import BlockwiseRecording
from jaxstoi.metrics.stoi.ni_stoi import NI_STOI
from jaxstoi.metrics.stoi.predict_stoi import get_predictor_metrics
from jaxstoi.metrics.stoi.predictor_network import STEP_FRAMES
from jaxstoi.metrics.stoi.scorer import Scorer
from jaxstoi.metrics.stoi.stoi import ESTOI, REFERENCE_ESTOI, STOI
from jaxstoi.metrics.stoi.worst_stretch import find_worst_stretch

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from numpy.typing import ArrayLike

    from jaxstoi.io.weights import StrPath

_MAX_COLUMNS = 1000  # a longer recording is averaged down to this many
_MAX_FREQUENCY_HZ, _RANGE_DB, _FRAME_SECONDS = 8000, 70, 0.025


def _compute_spectrogram(audio: Audio, column_count: int) -> tuple[np.ndarray, float]:
    """Return the mean power of `audio` in dB, shape (bins, `column_count`), and its top in Hz."""
    size, edges = (
        round(_FRAME_SECONDS * audio.sample_rate),
        np.linspace(0, audio.size, column_count + 1),
    )
    window, column_width = np.hanning(size), edges[1]
    bin_count = min(size // 2, round(_MAX_FREQUENCY_HZ * _FRAME_SECONDS))
    blocks = (convert_to_float(block, np.float32) for block in audio.read_blocks())
    frames = split_into_windows(
        itertools.chain([np.zeros(size // 2, np.float32)], blocks), size, size // 2
    )
    power, counts = np.zeros((column_count, bin_count)), np.zeros((column_count, 1))
    for first_frame in itertools.count(0, 512):
        if not (batch := list(itertools.islice(frames, 512))):
            break
        column_indices = np.minimum(
            (first_frame + np.arange(len(batch))) * (size // 2) // column_width, column_count - 1
        ).astype(int)
        np.add.at(power, column_indices, np.abs(np.fft.rfft(batch * window)[:, :bin_count]) ** 2)
        np.add.at(counts, column_indices, 1)
    full_scale = np.maximum(counts, 1) * window.sum() ** 2 / 2
    return 10 * np.log10(power / full_scale + 1e-20).T, bin_count / _FRAME_SECONDS


def _average_by_column(values: np.ndarray, seconds: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Average each row of `values`, at `seconds`, between `edges`. An empty column is NaN."""
    counts = np.histogram(seconds, edges)[0]
    sums = np.array([np.histogram(seconds, edges, weights=row)[0] for row in values.astype(float)])
    return sums / np.where(counts, counts, np.nan)


def _find_worst_span(segment_scores: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Return `find_worst_stretch` of STOI's `segment_scores`, which are centred at `seconds`."""
    starts = np.arange(0, seconds.size, STEP_FRAMES)
    counts = np.diff(starts, append=seconds.size)
    means = np.add.reduceat(segment_scores, starts) / counts
    return find_worst_stretch((means, None, counts / STEP_FRAMES), seconds[starts + counts // 2])


def _mark_worst_span(panel: "Axes", name: str, score: float, start: float, end: float) -> str:
    """Shade the span from `start` to `end` seconds in `panel`, and return its caption."""
    panel.axvspan(start, end, facecolor=("tab:red", 0.2), edgecolor="tab:red", zorder=0)
    return f"red: worst stretch by {name}, {score:.3f} from {start:.1f} to {end:.1f} s"


def _draw_prediction(panel: "Axes", maps: dict[str, Any], edges: np.ndarray) -> None:
    """Draw the predicted STOI in `maps` as dots, whose opacity is the speech weight."""
    local_stoi, _, speech = maps["predicted_stoi_map"]
    sums, weights = _average_by_column(
        np.stack([local_stoi * speech, speech]), maps["predicted_stoi_seconds"], edges
    )
    is_visible, centers = np.isfinite(weights), (edges[:-1] + edges[1:]) / 2
    panel.scatter(
        centers[is_visible],
        (sums / weights)[is_visible],
        8,
        alpha=weights[is_visible].clip(0.08, 1),
        lw=0,
    )


def draw_recording(
    degraded: "ArrayLike | StrPath",
    reference: "ArrayLike | StrPath | None",
    sample_rate: float | None,
    model: Any,
    channel: int | None,
    align: Align,
) -> "Figure":
    """Return the figure of `degraded`. `channel` and `align` are as in `score`."""
    table = load_recordings(degraded, reference, sample_rate)
    metrics = (STOI, ESTOI, NI_STOI) if table.has_references else (NI_STOI,)
    names = [*(metric.name for metric in metrics[:-1]), "predicted_stoi", NI_STOI.name]
    settings = resolve_settings(table, {}, names, model=model, channel=channel, align=align)
    params = settings.setups[0].params
    predictor_metrics = get_predictor_metrics(params)
    predicted_metrics = tuple(
        predictor_metrics[name] for name in ("predicted_stoi", *WORST_STRETCH)
    )
    if len(table) != 1:
        raise ValueError(f"subject must be one recording; got {len(table):,}")
    outputs: list[Any] = []
    run_pipeline(table, np.arange(1), settings, lambda *results: outputs.extend(results))
    rows, plan, (record,) = outputs
    if plan.errors or np.isnan(rows.values[0, 0]):
        raise ValueError(f"subject has no score to plot: {rows.errors[0][1]}")
    role_signals = {
        role: plan.get_item(record[role]) for role in reversed(settings.options.activity_roles)
    }
    audio = role_signals["degraded"]["degraded"]

    column_count = min(_MAX_COLUMNS, int(audio.seconds * RATE / HOP))
    edges = np.linspace(0, audio.seconds, column_count + 1)
    figure = create_figure(10, 4.9 + 1.7 * len(metrics))
    spectrogram_panel, activity_panel, *panels, score_panel = figure.subplots(
        3 + len(metrics), sharex=True, height_ratios=[8, len(role_signals), *[5] * len(metrics), 5]
    )
    levels, max_frequency = _compute_spectrogram(audio, column_count)
    image_options: dict[str, Any] = {
        "origin": "lower",
        "aspect": "auto",
        "interpolation": "nearest",
    }
    image = spectrogram_panel.imshow(
        levels,
        extent=(0, audio.seconds, 0, max_frequency / 1000),
        vmin=levels.max() - _RANGE_DB,
        cmap="magma",
        **image_options,
    )
    figure.colorbar(image, ax=spectrogram_panel, label="dBFS", pad=0.01)
    name = "recording" if table.in_memory else table.degraded[0]
    suffix = f", channel {record['channel']:g}" if record["channel"] >= 0 else ""
    spectrogram_panel.set(ylabel="kHz", title=escape_label(name) + suffix)

    kept_fractions, band_images, empty_map = {}, {}, np.full((BAND_COUNT, column_count), np.nan)
    for metric, panel in zip(metrics, panels, strict=True):
        extent = (0, audio.seconds, -0.5, BAND_COUNT - 0.5)
        band_images[metric] = panel.imshow(
            empty_map, extent=extent, vmin=0, vmax=1, **image_options
        )
        panel.set_title(f"{metric.name} has no score", size="medium")
        panel.set_yticks(list(BAND_TICKS), list(BAND_TICKS.values()))
        panel.set_ylabel("band in Hz")
    captions: list[str] = []
    for role, signals in role_signals.items():
        role_metrics = tuple(metric for metric in metrics if metric.activity_role == role)
        offset = (signals["degraded"].start - audio.start) / audio.sample_rate
        with BlockwiseRecording(signals, get_local_layout().block_frame_count) as recording:
            frame_seconds = offset + (recording.find_active_frames(role) + 1) * HOP / RATE
            auxiliary_metrics = predicted_metrics if role == "degraded" else (REFERENCE_ESTOI,)
            scorer = Scorer(role_metrics + auxiliary_metrics, True)
            values, _, maps = scorer.score_recording(recording, params)
        if "predicted_stoi" in values:
            _draw_prediction(score_panel, maps, edges)
            captions.insert(0, f"dots: predicted_stoi = {values['predicted_stoi']:.3f}")
            if not table.has_references:
                span = np.array([values[name] for name in WORST_STRETCH])
                captions.append(_mark_worst_span(score_panel, "predicted_stoi", *span))
        if STOI.name in values:
            scores, seconds = maps["stoi_map"].mean(0), offset + maps["stoi_seconds"]
            (curve,) = _average_by_column(scores[None], seconds + HOP / RATE / 2, edges)
            score_panel.plot((edges[:-1] + edges[1:]) / 2, curve, color="black", lw=1)
            span = _find_worst_span(scores, seconds)
            captions += ["line: stoi", _mark_worst_span(score_panel, STOI.name, *span)]
            # The mean stays ESTOI, and a cell is 1 where the degraded signal loses nothing.
            maps["estoi_map"] = 1 - (maps["reference_estoi_map"] - maps["estoi_map"])
        kept_fractions[f"by the {role}"] = np.histogram(frame_seconds, edges)[0] / (
            edges[1] * RATE / HOP
        )
        for metric in (metric for metric in role_metrics if metric.name in values):
            panel, seconds = panels[metrics.index(metric)], maps[f"{metric.name}_seconds"]
            means = _average_by_column(
                maps[f"{metric.name}_map"], offset + seconds + HOP / RATE / 2, edges
            )
            band_images[metric].set_data(means)
            panel.set_title(f"{metric.name} = {values[metric.name]:.3f}", size="medium")
    activity_panel.imshow(
        list(kept_fractions.values()),
        extent=(0, audio.seconds, -0.5, len(kept_fractions) - 0.5),
        cmap="gray",
        vmin=-1,
        vmax=1,
        **image_options,
    )
    activity_panel.set_yticks(range(len(kept_fractions)), list(kept_fractions))
    activity_panel.set_title("grey: dropped as silence", size="medium")
    figure.colorbar(
        band_images[NI_STOI],
        ax=panels,
        label="score over 384 ms",
        pad=0.01,
        aspect=15 * len(panels),
    )
    score_panel.set_title("; ".join(captions), size="medium")
    score_panel.set(ylim=(0, 1.05), xlabel="seconds", ylabel="STOI")
    score_panel.grid(alpha=0.3)
    return figure
