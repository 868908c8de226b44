"""Compressed audio gives the samples that FFmpeg gives, and an error if it is corrupt."""

import re
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

from jaxstoi.errors import AudioError
from jaxstoi.io.audio import decoding
from jaxstoi.io.audio.refs import AudioReader, AudioRef
from jaxstoi.io.audio.spool import SpoolRequiredError
from tests.io.test_decoding import (
    decode_audio,
    decode_with_pyav,
    encode_audio,
    replace_sizes,
    write_compressed,
)
from tests.support.oracles import assert_close

pytestmark = pytest.mark.usefixtures("write_audio")  # for its working directory


def copy_stream(input_path, output_path, get_timestamp):
    """Copy each packet to `get_timestamp(seconds)`, and drop it if that is None."""
    with av.open(input_path) as source, av.open(output_path, "w") as destination:
        stream = destination.add_stream_from_template(source.streams.audio[0])
        for packet in source.demux(audio=0):
            if packet.size and (time := get_timestamp(packet.pts * packet.time_base)) is not None:
                packet.pts = packet.dts = round(time / packet.time_base)
                packet.stream = stream
                destination.mux(packet)
    return Path(output_path).read_bytes()


def flip_bit(content, offset):
    return content[:offset] + bytes([content[offset] ^ 16]) + content[offset + 1 :]


@pytest.mark.parametrize(("name", "codec"), [("a.wv", "wavpack"), ("a.mka", "flac")])
def test_a_frame_whose_crc_fails_is_an_error(pair, name, codec):
    write_compressed(name, pair[1], codec)
    content = Path(name).read_bytes()
    assert_close(decode_audio(content, name), decode_with_pyav(content)[:, 0], 0)
    with pytest.raises(AudioError, match="corrupt"):
        decode_audio(flip_bit(content, len(content) // 2), name)


@pytest.mark.parametrize("repeat_count", [1, 8], ids=["short", "long"])
def test_a_corrupt_or_lost_ogg_page_is_an_error_for_a_segment(pairs, repeat_count):
    write_compressed(
        "a.oga", np.tile(pairs[1].ravel(), repeat_count), "flac", page_duration="20000"
    )
    content = Path("a.oga").read_bytes()
    offsets = [match.start() for match in re.finditer(b"OggS\0", content)]
    start, stop = offsets[10:12]
    for corrupt_content, cause in [
        (flip_bit(content, stop - 1), "fails its CRC"),
        (flip_bit(content, start), "page is missing"),
        (content[:start] + content[stop:], "page is missing"),
        (content[:stop] + content[start:], "page is missing"),
        (content + flip_bit(content, 0), "page is missing"),
        (content[: offsets[-1]], "truncated"),
    ]:
        Path("b.oga").write_bytes(corrupt_content)
        assert cause in str(AudioReader([]).open_ref(AudioRef("b.oga", (4.0, 7.0))))
    segment = AudioReader([]).open_ref(AudioRef("a.oga", (4.0, 7.0)))
    segment.copy_into(samples := np.zeros(segment.size))
    assert_close(samples, pairs[1].ravel()[64000:112000], 2**-15)


@pytest.mark.parametrize("has_length", ["0", "1"])
def test_overwritten_mp3_frames_are_an_error(pair, has_length):
    write_compressed("a.mp3", pair[1], "libmp3lame", write_xing=has_length)
    content, frame_bytes = Path("a.mp3").read_bytes(), 288
    start = len(content) - 40 * frame_bytes
    for filler in (b"\0", b"x"):
        with pytest.raises(AudioError, match="corrupt"):
            decode_audio(content[:start] + filler * frame_bytes + content[start + frame_bytes :])


def test_an_mp3_that_lacks_its_last_frames_is_truncated(pairs):
    write_compressed("a.mp3", np.tile(pairs[1].ravel(), 2), "libmp3lame")
    with pytest.raises(AudioError, match="truncated"):
        decode_audio(Path("a.mp3").read_bytes()[: -3 * 288])  # under 1% of its bytes


def test_short_zeroed_range_in_matroska_is_an_error(pair):
    write_compressed("a.webm", pair[1], "libopus", cluster_time_limit="100")
    content = Path("a.webm").read_bytes()
    cluster = content.index(b"\x1f\x43\xb6\x75", len(content) // 2)
    with pytest.raises(AudioError, match="corrupt"):
        decode_audio(content[:cluster] + bytes(32) + content[cluster + 32 :], "a.webm")


@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
def test_multichannel_ogg_has_the_channel_order_of_wav(subtype):
    wav_order = ["FL", "FR", "FC", "LFE", "BL", "BR"]
    ogg_order = ["FL", "FC", "FR", "BL", "BR", "LFE"]  # RFC 7845, 5.1.1.2
    frequencies = np.array([40 + 10 * wav_order.index(name) for name in ogg_order])
    tones = np.sin(2 * np.pi * np.arange(48000)[:, None] / 16000 * frequencies) / 4
    audio = decoding.open_bytes(encode_audio(tones, format="OGG", subtype=subtype), "a.ogg")
    peaks = np.abs(np.fft.rfft(audio.source, axis=0)).argmax(axis=0) / audio.seconds
    assert_close(peaks, [40, 50, 60, 70, 80, 90], 0.5)


@pytest.mark.parametrize("codec", ["g722", "libmp3lame"])
def test_compressed_wav(pair, codec):
    write_compressed("a.wav", pair[1], codec)
    content = Path("a.wav").read_bytes()
    expected_samples = decode_with_pyav(content)[:, 0]
    for variant in (content, content + b"LIST\4\0\0\0INFO", replace_sizes(content, 0, 0)):
        assert_close(decode_audio(variant), expected_samples, 0)
    assert_close(decode_audio(content * 2), np.tile(expected_samples, 2), 0)
    with pytest.raises(AudioError, match="truncated"):
        decode_audio(content[:-5000])


@pytest.mark.parametrize("subtype", ["G721_32", "NMS_ADPCM_16", "GSM610", "IMA_ADPCM"])
def test_adpcm_and_gsm_in_wav(write_audio, pair, subtype):
    write_audio("a.wav", pair[1], subtype=subtype)
    samples = decode_audio(Path("a.wav").read_bytes())[:48000]
    assert np.corrcoef(samples, pair[1])[0, 1] > 0.8


def test_ogg_that_was_cut_by_stream_copy(write_audio, pair):
    rng = np.random.default_rng(0)
    write_compressed("a.webm", pair[1], "libopus")
    write_audio("a.ogg", np.tile(pair[1], 2))
    for input_path, get_timestamp in [
        ("a.webm", lambda time: time + rng.integers(4) / 1000),
        ("a.webm", lambda time: time - 1.1 if time > 1 else None),
        ("a.ogg", lambda time: time if time > 1 else None),
    ]:
        content = copy_stream(input_path, "copy.ogg", get_timestamp)
        assert_close(decode_audio(content), decode_with_pyav(content)[:, 0], 0)


@pytest.mark.parametrize("clock_ratio", [Fraction(9, 10), Fraction(11, 10)])
def test_drifting_timestamps_are_not_a_gap(pair, clock_ratio):
    write_compressed("a.mka", pair[1], "flac")
    content = copy_stream("a.mka", "b.mka", lambda time: time * clock_ratio)
    assert_close(decode_audio(content), pair[1], 2**-15)
    with pytest.raises(AudioError, match=r"0\.50 s of its audio are missing"):
        decode_audio(copy_stream("a.mka", "b.mka", lambda time: time + 0.5 if time > 1 else time))


def test_a_worker_probes_a_long_file_once(pairs, monkeypatch):
    write_compressed("a.mka", np.tile(pairs[1].ravel(), 8), "pcm_s16le")
    probes = []
    monkeypatch.setattr(decoding, "_read_if_short", lambda *arguments: probes.append(arguments))
    for _ in range(3):
        with pytest.raises(SpoolRequiredError):
            decoding.open_audio("a.mka", may_spool=False)
    assert len(probes) == 1
