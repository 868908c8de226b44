"""Compressed audio and the sound of videos, decoded by PyAV."""

import contextlib
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, cast

import av
import numpy as np

from jaxstoi.engine.audio import convert_to_float
from jaxstoi.errors import AudioError, ErrorCode
from jaxstoi.io.audio.headers import TRUNCATED, read_xing_header

if TYPE_CHECKING:
    from av.container import InputContainer

_OPTIONS = {
    # No playlist, script or other format that names further files, and no way to open one.
    "format_whitelist": (
        "aac,ac3,amr,ape,asf,avi,caf,eac3,flv,matroska,mov,mp3,mpeg,ogg,w64,wav,wv"
    ),
    "protocol_whitelist": "none",
}
_CODEC_OPTIONS = {"err_detect": "crccheck+explode"}  # by default, a corrupt frame is concealed
_FORMATS_WITH_DURATION = ("ape", "asf", "avi", "matroska", "mov", "wv")
_FORMATS_THAT_LOG_CORRUPTION = ("asf", "flv", "matroska")  # and then skip to the next valid block
_RAW_FORMATS = ("aac", "mp3")  # streams without a container
_TAG_MARKERS = (b"ID3", b"TAG", b"Xing", b"Info")
_TOLERANCE_SECONDS = 0.2  # for a codec's delay and padding, and for jitter in timestamps


def _reject_nested_open(*arguments: object) -> None:
    raise AudioError(ErrorCode.UNSUPPORTED, "refers to another file, which is not followed")


def _get_stated_end(container: "InputContainer", stream: "av.AudioStream") -> float:
    """Return the end of `stream` in seconds as `container` states it, or 0 if it does not."""
    if not container.format.name.startswith(_FORMATS_WITH_DURATION):
        return 0
    if "DURATION" in stream.metadata:  # in Matroska, as hours:minutes:seconds
        return float(np.polyval(list(map(float, stream.metadata["DURATION"].split(":"))), 60))
    if container.format.name.startswith(("avi", "mov")) and stream.duration:
        return float(stream.duration * stream.time_base)
    return (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0


def _decode_packets(
    container: "InputContainer", stream: "av.AudioStream", stated_packet_count: int
) -> Iterator["av.AudioFrame"]:
    """Yield the frames of `stream`, and raise if a packet is corrupt or too few are present.

    Tags and partial packets at the ends and joins of a raw stream are skipped.
    """
    stream.codec_context.options = dict(_CODEC_OPTIONS)
    is_mp3 = stream.codec_context.name.startswith("mp3")
    is_raw = container.format.name in _RAW_FORMATS or (is_mp3 and container.format.name == "wav")
    is_corrupt, packet_count = False, 0
    for packet in container.demux(stream):
        if packet.size > 0:
            packet_count += 1
        try:
            frames = packet.decode()
            # The MP3 decoder skips zeros, which are packets that were overwritten.
            is_valid = not (is_raw and bytes(packet).startswith(b"\0"))
        except av.InvalidDataError:
            if not is_raw:
                raise
            frames, is_valid = [], False
        if not is_valid and (stated_packet_count or packet_count > 2):
            is_corrupt |= not any(tag in bytes(packet) for tag in _TAG_MARKERS)
        if frames and is_corrupt:
            raise AudioError(ErrorCode.CORRUPT, "is corrupt: a frame cannot be decoded")
        yield from frames
    if packet_count < stated_packet_count - 1:  # some encoders count the Xing frame
        raise AudioError(*TRUNCATED)


def _validate_timestamps(
    frames: Iterator["av.AudioFrame"], stated_end: float
) -> Iterator["av.AudioFrame"]:
    """Yield `frames`, and raise if there is a gap between two of them or before `stated_end`.

    Each timestamp is compared with the previous frame's, so a clock's drift does not accumulate.
    """
    end, seconds = None, 0.0
    for frame in frames:
        start = (end or 0.0) if frame.time is None else frame.time
        if end is not None and (gap := start - end) > _TOLERANCE_SECONDS:
            detail = f"is corrupt: {gap:.2f} s of its audio are missing at {seconds:.2f} s"
            raise AudioError(ErrorCode.CORRUPT, detail)
        duration = frame.samples / frame.sample_rate
        end, seconds = start + duration, seconds + duration
        yield frame
    if max(end or 0.0, seconds) < stated_end - _TOLERANCE_SECONDS:
        raise AudioError(*TRUNCATED)


@contextlib.contextmanager
def _convert_errors() -> Iterator[None]:
    """Raise FFmpeg's errors as `AudioError`. Some demuxers only log a corrupt block."""
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as records:
            yield
    except av.FFmpegError as error:
        detail = f"is truncated or corrupt ({error.strerror})"
        raise AudioError(ErrorCode.CORRUPT, detail) from error
    for _, component, message in records:
        if component.startswith(_FORMATS_THAT_LOG_CORRUPTION):
            raise AudioError(ErrorCode.CORRUPT, f"is truncated or corrupt ({message.strip()})")


def decode_blocks(file: IO[bytes]) -> Iterator[tuple[np.ndarray, int]]:
    """Yield the audio of `file` in blocks of shape (time, channels), each with its rate in Hz.

    Call this only in a worker: it sets FFmpeg's log level for the process, and a codec may crash.
    """
    prefix = file.read(64)
    file.seek(0)
    # The size in a WAV's header may be wrong, and `file` ends where its audio does.
    is_wav = prefix.startswith(b"RIFF") and prefix[8:12] == b"WAVE"
    options = _OPTIONS | ({"ignore_length": "1"} if is_wav else {})
    with (
        _convert_errors(),
        av.open(file, "r", container_options=options, io_open=_reject_nested_open) as container,
    ):
        stream = cast("av.AudioStream | None", container.streams.best("audio"))
        if stream is None:
            raise AudioError(ErrorCode.EMPTY, "has no sound")
        if stream.codec_context is None:
            raise AudioError(ErrorCode.UNSUPPORTED, "has a codec that FFmpeg cannot decode")
        counts = read_xing_header(prefix) if container.format.name == "mp3" else None
        frames = _decode_packets(container, stream, counts[0] if counts else 0)
        # FFmpeg infers these timestamps, and they jump in Ogg Vorbis that does not start at 0.
        is_ogg_vorbis = (container.format.name, stream.codec_context.name) == ("ogg", "vorbis")
        if not (container.format.name in _RAW_FORMATS or is_ogg_vorbis):
            frames = _validate_timestamps(frames, _get_stated_end(container, stream))
        for frame in frames:
            samples = frame.to_ndarray()
            samples = samples.T if frame.format.is_planar else samples.reshape(frame.samples, -1)
            is_int16 = samples.dtype == np.int16
            yield samples if is_int16 else convert_to_float(samples, np.float32), frame.sample_rate
