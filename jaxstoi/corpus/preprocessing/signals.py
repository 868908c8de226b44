"""Opening one side of a recording as the signals that the options ask for."""

from collections.abc import Sequence

from jaxstoi.corpus.preprocessing.plans import PreprocessingOptions
from jaxstoi.engine.audio import Audio
from jaxstoi.engine.measure import Role
from jaxstoi.errors import AudioError, ErrorCode
from jaxstoi.io.audio.refs import AudioReader, AudioRef, check_channel, select_channel

Signal = Audio | AudioError


def _check_channels(audio: Audio, channel: int | None, max_channels: int) -> Signal:
    if channel is None and audio.channels > max_channels:
        return AudioError(ErrorCode.CHANNEL_REQUIRED, f"has {audio.channels} channels")
    if channel is not None and audio.channels > 1:
        return check_channel(audio, channel) or audio
    return audio


def open_signals(
    reader: AudioReader, refs: Sequence[AudioRef], role: Role, options: PreprocessingOptions
) -> list[Signal]:
    """Open the `refs` of one `role` of a recording.

    In a separation task the result has a mono signal for each source, or one that serves for all.
    """
    source_count, signals = len(options.sources), list[Signal]()
    max_channels = 1 if len(refs) > 1 else source_count or 2
    for index, ref in enumerate(refs):
        if ref.source == "":
            return [AudioError(ErrorCode.MISSING, "is named").with_subject(f"no {role} file", role)]
        is_lazy = role == "reference" and not options.uses_reference  # its length may be enough
        signal = reader.open_ref(ref, (role, index), is_lazy)
        if isinstance(signal, Audio):
            signal = _check_channels(signal, options.channel, max_channels)
        if isinstance(signal, AudioError):
            noun = "signal" if isinstance(ref.source, Audio) else "file"
            signals.append(signal.with_subject(f"the {role} {noun}", role))
        elif not source_count:
            signals.append(signal)
        elif options.channel is not None:
            signals.append(select_channel(signal, options.channel))
        else:
            signals += (select_channel(signal, channel) for channel in range(signal.channels))
    may_be_one = role == "degraded" or isinstance(signals[0], AudioError)
    if source_count and len(signals) != source_count and not (len(signals) == 1 and may_be_one):
        channels = "one channel to use" if len(signals) == 1 else f"{len(signals)} channels"
        error = AudioError(ErrorCode.CHANNEL_COUNT, f"has {channels}, for {source_count} sources")
        return [error.with_subject(f"the {role} file", role)]
    return signals
