"""Unusual audio files are decoded completely, or rejected with the correct cause."""

import io
import struct
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile

from jaxstoi import score
from jaxstoi.corpus.preprocessing import workers
from jaxstoi.io.audio import spool
from jaxstoi.io.audio.decoding import open_audio
from jaxstoi.io.audio.headers import read_header
from tests.support.commands import run_command
from tests.support.oracles import assert_close, compute_expected_score


def encode_audio(samples, rate=16000, **options):
    soundfile.write(file := io.BytesIO(), samples, rate, **options)
    return file.getvalue()


def decode_audio(content, name="a.wav"):
    """Write `content` to the file `name`, and return all samples that jaxstoi decodes from it."""
    Path(name).write_bytes(content)
    audio = open_audio(name)
    audio.copy_into(samples := np.zeros(audio.size))
    assert not audio.decode_error
    return samples


def decode_with_pyav(content):
    """Decode `content` with FFmpeg's default options, to samples of shape (time, channels)."""
    with av.open(io.BytesIO(content)) as container:
        to_planar = av.AudioResampler("fltp").resample
        frames = [planar for frame in container.decode(audio=0) for planar in to_planar(frame)]
    return np.concatenate([frame.to_ndarray() for frame in frames], axis=1).T


def write_compressed(path, samples, codec, has_video=False, **options):
    with av.open(path, "w", options=options) as container:
        audio_stream = container.add_stream(codec, 16000, layout="mono", bit_rate=64000)
        if has_video:  # the video is longer than the audio
            video_stream = container.add_stream("mpeg4", 5, width=32, height=32)
            for frame_index in range(25):
                image = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8), "rgb24")
                image.pts = frame_index
                container.mux(video_stream.encode(image))
            container.mux(video_stream.encode())
        frame = av.AudioFrame.from_ndarray(np.float32(samples)[None], "flt", "mono")
        frame.sample_rate, frame.pts = 16000, 0
        container.mux([*audio_stream.encode(frame), *audio_stream.encode()])


def replace_sizes(wav, riff_size, data_size):
    offset = wav.index(b"data") + 4
    return (
        wav[:4]
        + struct.pack("<I", riff_size)
        + wav[8:offset]
        + struct.pack("<I", data_size)
        + wav[offset + 4 :]
    )


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT", "ULAW"])
def test_wavs_with_wrong_size_fields_are_read_completely(write_audio, pair, subtype):
    expected = write_audio("good.wav", pair[1], subtype=subtype)
    wav = Path("good.wav").read_bytes()
    start = wav.index(b"data")
    sizes = [
        (0, 0),
        (36, 0),
        (2**32 - 1,) * 2,
        (2 * 10**9 + 36, 2 * 10**9),
        (0x7FFFF024, 0x7FFFF000),
    ]
    for riff_size, data_size in [*sizes, (len(wav) - 8,) * 2, (start + 2400, 2400)]:
        assert_close(decode_audio(replace_sizes(wav, riff_size, data_size)), expected, 0)
    tails = [
        b"LIST\x05\0\0\0INFOx\0",
        b"TAG" + bytes(125),
        b"ID3" + b"x" * 9000,
        bytes(8000),
        b"LIST\x09\0\0\0INFO",
        b"stray",
    ]
    for tail in tails:
        assert_close(decode_audio(wav + tail), expected, 0)
    assert_close(decode_audio(wav + wav + wav), np.tile(expected, 3), 0)
    assert_close(
        decode_audio(encode_audio(expected[:20], format="WAV", subtype=subtype) * 1200).size, 24000
    )
    with pytest.raises(ValueError, match="goes on past the length in its header"):
        decode_audio(replace_sizes(wav, len(wav) - 8, 2400))


def test_size_field_that_overflowed_at_four_gibibytes():
    class HugeBytes(bytes):
        __len__ = lambda self: 44 + 2**32 + 2000  # noqa: E731

    wav = HugeBytes(replace_sizes(encode_audio(np.zeros(9), format="WAV"), 2036, 2000))
    assert read_header(wav, "a.wav").frames == 2**31 + 1000


def test_truncated_wav_with_long_tags(write_audio, pair):
    with soundfile.SoundFile("a.wav", "w", 16000, 1) as file:
        file.title = file.artist = file.comment = "words " * 120
        file.write(pair[1])
    with pytest.raises(ValueError, match="truncated"):
        decode_audio(Path("a.wav").read_bytes()[:50000])


@pytest.mark.parametrize(
    "options", [{"format": "FLAC"}, {"format": "OGG"}, {"format": "OGG", "subtype": "OPUS"}]
)
def test_concatenated_streams(write_audio, pairs, options):
    parts = [encode_audio(signal, **options) for signal in (*pairs[1][:2], pairs[1][0])]
    expected_samples = np.concatenate([decode_with_pyav(part)[:, 0] for part in parts])
    assert_close(decode_audio(b"".join(parts)), expected_samples, 1e-7)
    with pytest.raises(ValueError, match=r"changes its rate.*3\.00 s"):
        decode_audio(parts[0] + encode_audio(pairs[1][:2].T, **options))
    if "subtype" not in options:  # Opus is always decoded at 48 kHz
        with pytest.raises(ValueError, match=r"changes its rate.*3\.00 s"):
            decode_audio(parts[0] + encode_audio(pairs[1][0], 8000, **options))
    with pytest.raises(ValueError, match="truncated"):
        decode_audio(b"".join(parts)[:-3000])


@pytest.mark.parametrize("file_format", ["RF64", "AIFF", "AU", "CAF", "W64", "NIST"])
def test_trailing_audio_in_other_formats_is_rejected(write_audio, pair, file_format):
    content = encode_audio(pair[1], format=file_format)
    assert decode_audio(content + b"TAG" + bytes(125)).size >= 48000
    with pytest.raises(ValueError, match="goes on"):
        decode_audio(content + content[2000:])


def test_zeroed_range_or_concatenation_in_webm_is_an_error(write_audio, pairs):
    write_compressed("a.webm", pairs[1].ravel(), "libopus")
    webm = Path("a.webm").read_bytes()
    for content, cause in [
        (webm[:9000] + bytes(4000) + webm[13000:], "missing"),
        (webm * 2, "joined"),
    ]:
        with pytest.raises(ValueError, match=cause):
            decode_audio(content, "a.webm")


def test_corrupt_flac_frame_is_detected(write_audio, pair):
    flac = bytearray(encode_audio(pair[1], format="FLAC"))
    flac[len(flac) // 2] ^= 4
    with pytest.raises(ValueError, match="corrupt"):
        decode_audio(flac)


def test_mp3s_are_decoded_completely_without_console_output(write_audio, pair, capfd):
    x = write_audio("x.wav", pair[0])
    y = write_audio("plain.mp3", pair[1], bitrate_mode="VARIABLE", compression_level=0)
    mp3, cover_art = Path("plain.mp3").read_bytes(), np.random.default_rng(0).bytes(2**19)
    tag = b"ID3\3\0\0\0\x20\0\0" + cover_art
    files = {
        "no_length": mp3[mp3.index(mp3[:2], mp3.index(b"LAME")) :],
        "large_id3": tag + mp3,
        "large_ape": mp3
        + b"APETAGEX"
        + bytes(24)
        + cover_art
        + b"APETAGEX"
        + struct.pack("<4I8x", 2000, 2**19 + 32, 0, 2**31),
        "joined": mp3 + b"TAG" + bytes(125) + b"ID3\3\0\0\0\0\0\x10" + bytes(16) + mp3,
    }
    for name, content in files.items():
        Path(f"{name}.mp3").write_bytes(content)
    table = score([f"{name}.mp3" for name in files], reference="x.wav", metrics="stoi")
    assert_close(table.seconds, [3, 3, 3, 6], 0.15)
    assert_close(decode_audio(files["joined"]), np.tile(y, 2), 1e-6)
    with pytest.raises(ValueError, match="truncated"):
        decode_audio(tag + mp3[:-5000])
    assert_close(table.stoi, compute_expected_score("stoi", x, y), 1e-3)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.m4a", "aac"),
        ("a.aac", "aac"),
        ("a.webm", "libopus"),
        ("a.wma", "wmav2"),
        ("a.mp4", "aac"),
        ("a.mkv", "flac"),
    ],
)
def test_compressed_audio_and_audio_streams_of_videos(write_audio, pair, name, codec):
    write_audio("x.wav", pair[0])
    Path("in").mkdir()
    fast_start = {"movflags": "faststart"} if name.endswith(("m4a", "mp4")) else {}
    write_compressed(
        f"in/{name}", pair[1], codec, has_video=name.endswith(("mp4", "mkv")), **fast_start
    )
    row = score("in", reference="x.wav", metrics="stoi").iloc[0]
    assert row.error is None
    assert_close(row.stoi, compute_expected_score("stoi", *pair), 0.02)
    if codec != "aac" or fast_start:  # a raw AAC stream has no length field
        with pytest.raises(ValueError, match="truncated"):
            decode_audio((content := Path(f"in/{name}").read_bytes())[: len(content) // 2], name)


def test_video_is_skipped_if_an_audio_file_has_the_same_stem(write_audio, pair):
    write_audio("in/a.wav", pair[1])
    write_compressed("in/a.mp4", pair[1], "aac", has_video=True)
    assert score("in").degraded.tolist() == ["in/a.wav"]


def test_a_playlist_is_not_followed(write_audio, pair):
    write_audio("other.wav", pair[1])
    playlists = [
        b"ffconcat version 1.0\nfile other.wav\n",
        b"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nother.wav\n#EXT-X-ENDLIST\n",
    ]
    for playlist in playlists:
        for name in ("a.mp3", "a.m4a"):
            with pytest.raises(ValueError, match="corrupt"):
                decode_audio(playlist, name)


@pytest.mark.parametrize("max_small_job", [0, 256])
def test_windows_of_a_long_stream_decode_it_once(write_audio, pairs, monkeypatch, max_small_job):
    signals = [
        write_audio(name, np.tile(pairs[1].ravel(), 8) * gain)
        for name, gain in [("0.flac", 1), ("1.flac", 0.5)]
    ]
    for name in map(Path, ("0.flac", "1.flac")):  # zero the length in the header
        name.write_bytes((flac := name.read_bytes())[:22] + bytes(4) + flac[26:])
    rows = [
        f'{{"degraded": "{n % 2}.flac", "offset": {3 * n}, "duration": 2.5}}' for n in range(24)
    ]
    Path("list.jsonl").write_text("\n".join(rows))
    fills, fill = [], spool._Spool._fill
    monkeypatch.setattr(spool._Spool, "_fill", lambda *arguments: fills.append(fill(*arguments)))
    monkeypatch.setattr(workers, "MAX_IN_PROCESS_RECORDINGS", max_small_job)
    table = score("list.jsonl", metrics="ni_stoi")
    windows = (signals[n % 2][48000 * n :][:40000] for n in range(24))
    assert_close(table.ni_stoi, [compute_expected_score("ni_stoi", y, y) for y in windows])
    assert len(fills) == 2


def test_a_file_that_is_replaced_while_it_is_scored(write_audio, pairs):
    write_audio("a.wav", np.tile(pairs[1].ravel(), 8))
    write_audio("b.wav", np.tile(pairs[0].ravel(), 8))
    audio = open_audio("a.wav")
    Path("b.wav").replace("a.wav")
    assert (list(audio.read_blocks()), str(audio.decode_error)) == (
        [],
        "changed while it was being scored",
    )


def test_full_tmpdir_error_names_the_directory(write_audio, pairs, monkeypatch):
    write_audio("a.mp3", np.tile(pairs[1].ravel(), 8))
    monkeypatch.setattr(spool.tempfile, "TemporaryFile", lambda **_: io.FileIO("/dev/full", "w"))
    result = run_command("score", "a.mp3")
    assert (result.exit_code, "TMPDIR" in result.stderr, result.stderr.count("\n")) == (1, True, 1)
    assert spool.tempfile.gettempdir() in result.stderr
