"""Fitting a speech model on files."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxstoi.corpus import scheduling
from jaxstoi.corpus.loading import load_recordings
from jaxstoi.engine.audio import Audio
from jaxstoi.io.progress import show_progress
from jaxstoi.metrics.stoi.speech_model import SpeechModel, fit_signals


def fit_files(
    paths: Sequence[str],
    components: int = 1,
    progress: bool = False,
    columns: Mapping[str, str] | None = None,
) -> SpeechModel:
    """Fit a model with `components` components on every channel of the clean speech in `paths`.

    An unreadable file raises, so that a model never silently lacks part of its data.
    """
    recordings = load_recordings(paths, columns=columns, is_clean_only=True)
    streamed_signals = []

    def iterate_signals() -> Iterator[tuple[str, Audio]]:
        groups = scheduling.split_into_groups(recordings, np.arange(len(recordings)), 1)
        for group in groups:
            for path, audio in recordings.read_signals(group.tolist()):
                for channel in range(audio.channels):
                    signal = audio.cut(0, audio.size, channel)
                    if callable(signal.source):
                        streamed_signals.append((path, signal))
                    yield path, signal
                advance()

    with show_progress("Fitting", len(recordings), progress) as advance:
        model = fit_signals(iterate_signals(), components)
    for path, signal in streamed_signals:
        if signal.decode_error:
            raise signal.decode_error.with_subject(path)
    return model
