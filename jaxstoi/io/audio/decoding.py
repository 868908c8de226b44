"""Reading audio files, each with the decoder for its format, and refusing those past a limit."""

import collections
import contextlib
import functools
import io
import itertools
import mmap
import os
import re
import stat
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import miniaudio
import numpy as np
import soundfile

from jaxstoi.engine.audio import BLOCK, Audio
from jaxstoi.engine.validation import validate_sample_rate
from jaxstoi.errors import AudioError, ErrorCode
from jaxstoi.io.audio import spool
from jaxstoi.io.audio.headers import TRAILING_DATA, TRUNCATED, Header, read_header
from jaxstoi.io.containers.members import CHANGED

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

MAX_HOURS = 24
MAX_CHANNELS = 64
_MAX_EAGER_SAMPLES = 2**20  # a larger file is decoded in blocks each time that it is read
_MAX_IN_MEMORY_SAMPLES = 2**25  # the same for bytes in memory; more go to a temporary file
_MAX_EAGER_BYTES = 2**23
_INT16_SUBTYPES = {"PCM_16", "PCM_S8", "PCM_U8", "ULAW", "ALAW"}
_UNKNOWN_LENGTH = np.iinfo(np.int64).max
_MAX_FLAC_TRAILER_BYTES = 2**15
_NO_BYTES = ErrorCode.EMPTY, "is empty: it has 0 bytes"


@contextlib.contextmanager
def _convert_errors() -> Iterator[None]:
    try:
        yield
    except soundfile.LibsndfileError as error:
        is_known = error.code != 1  # which is an unrecognised format
        cause = "is truncated or corrupt" if is_known else "is corrupt, or in an unknown format"
        raise AudioError(ErrorCode.CORRUPT, f"{cause} ({error.error_string})") from error
    except miniaudio.DecodeError as error:
        raise AudioError(ErrorCode.CORRUPT, f"is truncated or corrupt ({error})") from error
    except OSError as error:
        raise AudioError(ErrorCode.UNREADABLE, f"cannot be read ({error.strerror})") from error


def _get_identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_mtime_ns, status.st_ino


class _File(NamedTuple):
    """A file as it was when it was first opened, or its `data` in memory."""

    name: str
    identity: tuple[int, ...] = ()
    data: bytes = b""

    def check_unchanged(self, file: IO[bytes]) -> None:
        if not self.data and _get_identity(os.fstat(file.fileno())) != self.identity:
            raise AudioError(*CHANGED)

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Yield a binary file. Any failure to read or decode it is raised as an `AudioError`."""
        with (
            _convert_errors(),
            io.BytesIO(self.data) if self.data else io.FileIO(self.name) as file,
        ):
            self.check_unchanged(file)
            yield file
            self.check_unchanged(file)


# Files that need a spool. A worker decodes a minute to find that out, so it does so only once.
_long_files: collections.deque[_File] = collections.deque(maxlen=64)


class _FileSlice(io.RawIOBase):
    """The bytes of `file` from `start` to `stop`, as a file."""

    def __init__(self, file: Any, start: int, stop: int) -> None:
        self._file, self._start, self._stop = file, start, stop
        file.seek(start)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = (self._start, self._file.tell(), self._stop)[whence]
        return int(self._file.seek(max(origin + offset, self._start))) - self._start

    def readinto(self, buffer: "WriteableBuffer") -> int:
        remaining = max(self._stop - self._file.tell(), 0)
        return int(self._file.readinto(memoryview(buffer)[:remaining]))


class _SequentialReader(soundfile.SoundFile):
    """A file that libsndfile reads sequentially."""

    def __init__(self, file: IO[bytes]) -> None:
        file.seek(0)
        # libsndfile closes the descriptor that it is given.
        super().__init__(os.dup(file.fileno()) if isinstance(file, io.FileIO) else file)
        self.dtype = "int16" if self.subtype in _INT16_SUBTYPES else "float32"

    def seekable(self) -> bool:
        """Stop soundfile from seeking after each read, which is slow in FLAC."""
        return False

    def has_random_access(self) -> bool:
        return super().seekable() and self.frames != _UNKNOWN_LENGTH

    def read_blocks(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """Yield the frames from `start` to `stop`, which may lie past an unknown end."""
        if start:
            self.seek(start)
        for first in range(start, stop, BLOCK):
            samples = self.read(min(BLOCK, stop - first), self.dtype, always_2d=True)
            has_ended = len(samples) < min(BLOCK, stop - first)
            if has_ended and self.frames != _UNKNOWN_LENGTH:
                raise AudioError(*TRUNCATED)
            yield samples
            if has_ended:
                return


def _validate_limits(sample_rate: int, channels: int, frames: int) -> None:
    try:
        max_frames = MAX_HOURS * 3600 * validate_sample_rate(sample_rate)
    except ValueError as error:
        raise AudioError(ErrorCode.UNSUPPORTED, f"is refused: {error}") from error
    if channels > MAX_CHANNELS:
        detail = f"claims {channels} channels; the limit is {MAX_CHANNELS}"
        raise AudioError(ErrorCode.UNSUPPORTED, detail)
    if frames > max_frames:
        detail = f"claims {frames / sample_rate / 3600:,.1f} hours; the limit is {MAX_HOURS} hours"
        raise AudioError(ErrorCode.UNSUPPORTED, detail)
    if not frames:
        raise AudioError(ErrorCode.EMPTY, "is empty: it holds no samples")


def _read_pcm(file: Any, header: Header, start: int, stop: int) -> Iterator[np.ndarray]:
    file.seek(header.spans[0][0] + start * header.channels * np.dtype(header.dtype).itemsize)
    for first in range(start, stop, BLOCK):
        samples = np.empty((min(BLOCK, stop - first), header.channels), header.dtype)
        if file.readinto(samples.data.cast("B")) < samples.nbytes:
            raise AudioError(*TRUNCATED)
        yield samples


def _read_range(source: _File, header: Header, start: int, stop: int) -> Iterator[np.ndarray]:
    """Yield the frames from `start` to `stop` of a file with random access."""
    with source.open() as file:
        if header.decoder == "pcm":
            yield from _read_pcm(file, header, start, stop)
            return
        with _SequentialReader(file) as reader:
            yield from reader.read_blocks(start, stop)
            if reader.format == "FLAC" and stop == reader.frames:
                file.seek(max(file.tell() - _MAX_FLAC_TRAILER_BYTES // 2, 0))  # it reads ahead
                rest = file.read(size := 2 * _MAX_FLAC_TRAILER_BYTES)
                if len(rest) == size and not re.search(rb"APETAGEX|ID3[\2-\4]\0", rest):
                    raise AudioError(*TRAILING_DATA)


def _decode_blocks(file: IO[bytes], header: Header) -> Iterator[tuple[np.ndarray, int]]:
    """Yield all the blocks of `file`, each with its sample rate."""
    if header.decoder == "pcm":  # whatever size its header states
        for block in _read_pcm(file, header, 0, header.frames):
            yield block, header.sample_rate
        return
    slices: Iterator[Any] = (_FileSlice(file, *span) for span in header.spans)
    for stream in slices if header.spans else [file]:
        if header.decoder == "ffmpeg":
            from jaxstoi.io.audio import ffmpeg  # PyAV takes 0.03 s to import

            yield from ffmpeg.decode_blocks(stream)
            continue
        with _SequentialReader(stream) as reader:
            rate = reader.samplerate
            _validate_limits(rate, reader.channels, reader.frames % _UNKNOWN_LENGTH or 1)
            yield from ((block, rate) for block in reader.read_blocks(0, reader.frames))


def _read_sequentially(source: _File, header: Header) -> Iterator[Audio]:
    """Yield the consecutive parts of `source`, a file without random access."""

    def get_format(block: tuple[np.ndarray, int]) -> tuple[int, int, np.dtype]:
        return block[1], block[0].shape[1], block[0].dtype

    with source.open() as file:
        frames, groups = 0, itertools.groupby(_decode_blocks(file, header), get_format)
        (rate, channels, _), blocks = next(groups, ((8000, 1, None), iter(())))
        # libsndfile's blocks are large, and FFmpeg's are small.
        while batch := list(itertools.islice(blocks, 256 if header.decoder == "ffmpeg" else 1)):
            samples = np.concatenate([block for block, _ in batch])
            frames += len(samples)
            _validate_limits(rate, channels, frames)
            yield Audio.from_array(samples, rate)
        _validate_limits(rate, channels, frames)
        if next(groups, None):
            detail = f"changes its rate, channels or sample type after {frames / rate:.2f} s"
            raise AudioError(ErrorCode.UNSUPPORTED, detail)


def _read_if_short(source: _File, header: Header, max_sample_count: int) -> Audio | None:
    blocks, sample_count = list[Any](), 0
    for part in _read_sequentially(source, header):
        blocks.append(part.source)
        sample_count += blocks[-1].size
        if sample_count > max_sample_count:
            return None
    return Audio.from_array(np.concatenate(blocks), part.sample_rate)


@functools.lru_cache(maxsize=64)  # a manifest may name many windows of one file
def _read_large_header(source: _File) -> Header:
    with source.open() as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return read_header(data, source.name)


def _decode_bytes(data: bytes, header: Header) -> np.ndarray:
    """Decode `data`: PCM, or 16-bit FLAC, for which miniaudio takes 60% of libsndfile's time."""
    sample_count = header.frames * header.channels
    if header.decoder == "pcm":
        return np.frombuffer(data, header.dtype, sample_count, header.spans[0][0])
    samples = np.frombuffer(miniaudio.flac_read_s16(data).samples, np.int16)
    if samples.size > sample_count:
        raise AudioError(*TRAILING_DATA)
    if samples.size < sample_count:  # miniaudio skips a frame whose checksum fails
        raise AudioError(ErrorCode.TRUNCATED, f"{TRUNCATED[1]}, or is corrupt")
    return samples


def _open_source(
    source: _File, data: bytes, max_sample_count: int, may_spool: bool, is_lazy: bool = False
) -> Audio:
    """Open `source`, and decode it eagerly if it has at most `max_sample_count` samples.

    `data` is the file's content, or empty for a large file.
    """
    with _convert_errors():
        header = read_header(data, source.name) if data else _read_large_header(source)
        decoder, spans, rate, channels, frames, dtype = header
        if decoder in ("pcm", "flac16"):
            _validate_limits(rate, channels, frames)
            if data and not is_lazy and frames * channels <= max_sample_count:
                return Audio.from_array(_decode_bytes(data, header).reshape(frames, -1), rate)
    if decoder == "libsndfile" and not spans:
        with source.open() as file, _SequentialReader(file) as reader:
            rate, channels, dtype = reader.samplerate, reader.channels, reader.dtype
            if frames := reader.frames if reader.has_random_access() else 0:
                _validate_limits(rate, channels, frames)
    read_range = functools.partial(_read_range, source, header)
    if not is_lazy and 0 < frames * channels <= max_sample_count:
        return Audio.from_array(np.concatenate(list(read_range(0, frames))), rate)
    if frames and not source.data:
        return Audio(read_range, rate, frames, channels, np.dtype(dtype or np.int16))
    # FFmpeg runs only in a worker, where a crash costs one file. A worker may not spool.
    is_decoded_here = not (frames or (decoder == "ffmpeg" and may_spool))
    if is_decoded_here and (audio := _read_if_short(source, header, max_sample_count)):
        return audio
    if may_spool:
        return spool.decode_in_worker(max_sample_count, _read_sequentially, source, header)
    if not source.data:
        _long_files.append(source)
    raise spool.SpoolRequiredError


def open_audio(path: str, may_spool: bool = True, is_lazy: bool = False) -> Audio:
    """Validate the header of the file at `path`, and decode the file if it is small.

    If `is_lazy`, a file with random access is decoded only when it is read.
    A long file without random access is decoded to a temporary file. A worker process passes
    `may_spool=False`: it then runs FFmpeg itself, and such a file raises `SpoolRequiredError`.
    """
    try:
        status = os.stat(path)
    except FileNotFoundError as error:
        detail = "is a link whose target is missing" if os.path.islink(path) else "is missing"
        raise AudioError(ErrorCode.MISSING, detail) from error
    except (OSError, ValueError) as error:
        raise AudioError(ErrorCode.UNREADABLE, f"cannot be opened ({error})") from error
    if not stat.S_ISREG(status.st_mode):
        raise AudioError(ErrorCode.UNREADABLE, "is not a regular file")
    if not status.st_size:
        raise AudioError(*_NO_BYTES)
    source = _File(path, _get_identity(status))
    if not may_spool and source in _long_files:
        raise spool.SpoolRequiredError
    with _convert_errors(), io.FileIO(path) as file:
        data = file.read() if status.st_size <= _MAX_EAGER_BYTES else b""
        source.check_unchanged(file)
    return _open_source(source, data, _MAX_EAGER_SAMPLES, may_spool, is_lazy)


def open_bytes(data: bytes, name: str, may_spool: bool = True) -> Audio:
    """As `open_audio`, for a file's content `data`. Any very long one needs a temporary file."""
    if not data:
        raise AudioError(*_NO_BYTES)
    return _open_source(_File(name, data=data), data, _MAX_IN_MEMORY_SAMPLES, may_spool)
