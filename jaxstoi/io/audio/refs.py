"""`AudioRef`, which says where some audio is, and the reader that opens it."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from jaxstoi.engine.audio import Audio
from jaxstoi.errors import AudioError, ErrorCode
from jaxstoi.io import addresses
from jaxstoi.io.containers.access import MemberReader
from jaxstoi.io.containers.members import Member, get_file_signature

_MAX_OVERSHOOT_SECONDS = 0.5  # by which a span may end after its audio, as in Kaldi
_MAX_ROUNDING_SECONDS = 0.099  # by which a manifest may understate a whole file's duration

# A path, a member of a container, a file's bytes, samples, or why there is no audio.
type AudioSource = str | Member | bytes | Audio | AudioError


class AudioRef(NamedTuple):
    """Where some audio is. Nothing is decoded until an `AudioReader` opens it."""

    source: AudioSource
    span: addresses.Span | None = None
    channel: int | None = None  # if set, the audio is mono
    is_channel_optional: bool = False  # whether a file without that channel is taken as it is
    stated_duration: float | None = None  # in seconds, if its row's window may be the whole file

    def get_signature(self) -> tuple[Any, ...] | None:
        """Return values that change when the audio does, or None if it is in no file."""
        signature: tuple[Any, ...] | None = None
        if isinstance(self.source, Member):
            signature = self.source.signature and (*self.source.signature, self.source.name)
        elif isinstance(self.source, str):
            signature = get_file_signature(self.source)
        selectors = (self.span, self.channel, self.stated_duration)
        return signature and (*signature, *(value for value in selectors if value is not None))

    def resolve_window(
        self, window: addresses.Span | None, audio: Audio | AudioError
    ) -> addresses.Span | None:
        """Return its row's `window`, or None if that is only the rounded duration of `audio`."""
        if self.stated_duration is None or isinstance(audio, AudioError):
            return window
        excess = self.stated_duration - audio.seconds
        return None if -_MAX_ROUNDING_SECONDS <= excess <= _MAX_OVERSHOOT_SECONDS else window


def check_channel(audio: Audio, channel: int) -> AudioError | None:
    """Return an error if `audio` has no such `channel`."""
    if channel < audio.channels:
        return None
    available = f"0 to {audio.channels - 1}" if audio.channels > 1 else "only channel 0"
    return AudioError(ErrorCode.CHANNEL_COUNT, f"has no channel {channel}: it has {available}")


def select_channel(audio: Audio, channel: int) -> Audio:
    """Return one `channel` of `audio` as mono audio."""
    return dataclasses.replace(audio.cut(0, audio.size, channel), channels=1)


def locate_span(audio: Audio, span: addresses.Span | None) -> tuple[int, int]:
    """Return the sample indices of `span` in `audio`. Raises if `span` is not within `audio`."""
    if span is None:
        return 0, audio.size
    start, stop = span
    if start >= audio.seconds or audio.seconds + _MAX_OVERSHOOT_SECONDS < stop < addresses.NO_END:
        verb, time = ("begins", start) if start >= audio.seconds else ("ends", stop)
        detail = (
            f"ends at {audio.seconds:.2f} s, before the segment {verb}: {time:g} s is past the "
            "file's end"
        )
        raise AudioError(ErrorCode.PAST_END, detail)
    return round(start * audio.sample_rate), min(round(stop * audio.sample_rate), audio.size)


class AudioReader:
    """Opens the `expected` refs one after another. Consecutive refs to one file decode it once.

    Unless `may_spool`, a file that needs a temporary file raises `SpoolRequiredError`.
    """

    def __init__(self, expected: Iterable[AudioRef], may_spool: bool = True) -> None:
        self._members = MemberReader(r.source for r in expected if isinstance(r.source, Member))
        self._may_spool = may_spool
        # By slot: its last file, and that file's audio by channel, with None for all channels.
        self._cache: dict[Hashable, tuple[Any, dict[int | None, Audio | AudioError]]] = {}
        self.decoded_sample_count = 0

    def _decode_source(self, source: str | Member | bytes, is_lazy: bool) -> Audio | AudioError:
        from jaxstoi.io.audio import decoding  # arrays are scored without a decoder

        try:
            content = self._members.read_member(source) if isinstance(source, Member) else source
            if isinstance(content, str):
                content = decoding.open_audio(content, self._may_spool, is_lazy)
            elif isinstance(content, bytes):
                content = decoding.open_bytes(content, getattr(source, "name", ""), self._may_spool)
        except AudioError as error:
            return AudioError(error.code, error.detail)  # without the traceback's buffers
        if isinstance(content, Audio) and not callable(content.source):
            self.decoded_sample_count += content.size * content.channels
        return content

    def open_ref(
        self, ref: AudioRef, slot: Hashable = None, is_lazy: bool = False
    ) -> Audio | AudioError:
        """Return the audio of `ref`, or why there is none. Each `slot` caches its last file."""
        source = ref.source
        if isinstance(source, Audio | AudioError):
            return source
        if isinstance(source, str) and addresses.is_command(source):
            return AudioError(ErrorCode.UNSUPPORTED, "is a command, and commands are never run")
        key = source, get_file_signature(source) if isinstance(source, str) else None
        if slot not in self._cache or self._cache[slot][0] != key:
            self._cache[slot] = key, {None: self._decode_source(source, is_lazy)}
        audio = (by_channel := self._cache[slot][1])[None]
        if ref.channel is not None and isinstance(audio, Audio):
            if not (channel_error := check_channel(audio, ref.channel)):
                audio = by_channel.setdefault(ref.channel, select_channel(audio, ref.channel))
            elif not ref.is_channel_optional:
                return channel_error
        if isinstance(audio, AudioError) or ref.span is None:
            return audio
        try:
            return audio.cut(*locate_span(audio, ref.span))
        except AudioError as error:
            return error
