"""Input files: formats, directories, channels, pairing and corruption."""

import os
import struct
from pathlib import Path

import numpy as np
import pystoi
import pytest
from scipy.signal import resample_poly

from jaxstoi import score
from jaxstoi.degradations import reverberate, room_response
from tests.io.test_decoding import decode_with_pyav
from tests.support.oracles import assert_close, assert_row, compute_expected_score

FORMATS = {
    **{
        f"{subtype}.wav": {"subtype": subtype}
        for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW")
    },
    "LOUD.WAV": {},
    "deep/er/ünï cödé.flac": {},
    "vorbis.ogg": {},
    "lossy.mp3": {},
    "apple.aiff": {},
    "timit.sph": {"format": "NIST"},
}


def test_formats(write_audio, pair):
    clean = write_audio("clean.flac", pair[0])
    decoded = {
        f"in/{name}": write_audio(f"in/{name}", pair[1], **options)
        for name, options in FORMATS.items()
    }
    for name in ("notes.txt", "list.csv", ".hidden.wav", "._LOUD.wav", "wav"):
        Path("in", name).write_text("not audio")
    write_audio("in/.cache/copy.wav", pair[1])
    Path("in/deep/loop").symlink_to("..")
    table = score("in", reference="clean.flac")
    assert table.degraded.tolist() == sorted(decoded)
    assert table.error.isna().all()
    for _, row in table.iterrows():
        assert_row(row, clean, decoded[row.degraded])


def test_opus_is_scored_at_48_khz(write_audio, pair):
    clean = write_audio("clean.flac", pair[0])
    write_audio("in/speech.opus", pair[1], format="OGG", subtype="OPUS")
    samples = decode_with_pyav(Path("in/speech.opus").read_bytes())[:, 0]
    row = score("in", reference="clean.flac").iloc[0]
    x = pystoi.utils.resample_oct(clean, 10000, 16000)
    y = pystoi.utils.resample_oct(samples, 10000, 48000)
    assert_close([row.stoi, row.estoi], [pystoi.stoi(x, y, 10000, extended) for extended in (0, 1)])


def test_a_name_that_is_not_utf8(write_audio, pair):
    noisy = write_audio("in/a.wav", pair[1])
    Path("in/a.wav").rename(os.fsdecode(b"in/caf\xe9.wav"))
    assert_close(
        score("in", output="out.jsonl").ni_stoi, compute_expected_score("ni_stoi", noisy, noisy)
    )


def test_directory_without_audio_raises(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(ValueError, match="no audio files"):
        score(tmp_path)


def edit_file(path, transform):
    Path(path).write_bytes(transform(Path(path).read_bytes()))


def test_invalid_files_get_error_rows(write_audio, pair):
    noisy = write_audio("good.wav", pair[1])
    causes = {"missing.wav": "missing", "pipe.wav": "regular file", "loop.wav": "links"}
    os.mkfifo("pipe.wav")
    Path("loop.wav").symlink_to("loop.wav")
    for suffix in ("wav", "flac", "ogg", "mp3", "aiff", "au", "nist", "w64", "rf64", "voc", "caf"):
        name = f"cut.{suffix}"
        write_audio(name, pair[1])
        edit_file(name, lambda content: content[: len(content) * 2 // 3])
        causes[name] = "truncated"
    for name, content, cause in [
        ("empty.wav", b"", "empty"),
        ("junk.wav", b"RIFF" + bytes(range(256)), "corrupt"),
        ("phone.m4a", b"\0\0\0\x20ftypM4A " + bytes(200), "corrupt"),
        ("bare.raw", bytes(2000), "unknown format"),
    ]:
        Path(name).write_bytes(content)
        causes[name] = cause
    for name, samples, cause in [
        ("none.wav", np.zeros(0), "no samples"),
        ("short.wav", pair[1][:3000], "too short"),
        ("silent.wav", np.zeros(16000), "silent"),
        ("click.wav", np.eye(1, 16000, 8000)[0], "too little speech"),
        ("nan.wav", np.append(pair[1], np.nan), "NaN"),
    ]:
        write_audio(name, samples, subtype="FLOAT")
        causes[name] = cause

    table = score([*causes, "good.wav"]).set_index("degraded")
    assert {
        name: cause for name, cause in causes.items() if cause not in str(table.error[name])
    } == {}
    assert_close(
        table.ni_stoi,
        [np.nan] * len(causes) + [compute_expected_score("ni_stoi", noisy, noisy)],
        equal_nan=True,
    )


def test_a_wav_written_to_a_pipe_is_not_truncated(write_audio, pair):
    noisy = write_audio("a.wav", pair[1])
    edit_file("a.wav", lambda b: b[:4] + b"\xff" * 4 + b[8:40] + b"\xff" * 4 + b[44:])
    assert_close(score("a.wav").ni_stoi, compute_expected_score("ni_stoi", noisy, noisy))


def test_a_flac_without_a_length_and_an_ogg_with_a_tag(write_audio, pair):
    decoded = [write_audio(name, pair[1]) for name in ("a.flac", "b.ogg")]
    edit_file("a.flac", lambda b: b[:22] + bytes(4) + b[26:])
    edit_file("b.ogg", lambda b: b + b"TAG" + bytes(125))
    Path("loop.wav").symlink_to("loop.wav")
    assert_close(
        score(".").ni_stoi,
        [*(compute_expected_score("ni_stoi", y, y) for y in decoded), np.nan],
        equal_nan=True,
    )


def test_lag_is_estimated_per_channel(write_audio, pair):
    x, y = write_audio("clean.wav", pair[0]), pair[1]
    binaural = write_audio(
        "ears.wav", np.stack([np.pad(y, (1600, 0)), np.pad((x + y) / 2, (0, 1600))], 1)
    )
    row = score("ears.wav", reference="clean.wav").iloc[0]
    assert_close(
        [row.channel, row.lag_ms, row.stoi],
        [1, 0, compute_expected_score("stoi", x, binaural[:48000, 1])],
    )


def test_out_of_range_header_errors_name_the_limit(write_audio, pair):
    for name in ("fast.wav", "wide.wav", "long.flac"):
        write_audio(name, pair[1])
    edit_file("fast.wav", lambda b: b[:24] + struct.pack("<I", 2_000_000_000) + b[28:])
    edit_file("wide.wav", lambda b: b[:22] + struct.pack("<H", 1000) + b[24:])
    edit_file("long.flac", lambda b: b[:21] + bytes([b[21] | 15]) + b[22:])
    errors = score(["fast.wav", "wide.wav", "long.flac"]).error
    assert "384,000" in errors[0]
    assert "limit is 64" in errors[1]
    assert "24 hours" in errors[2]


def test_error_rows_keep_the_computable_metrics(write_audio, pair):
    clean, noisy = write_audio("clean/crashed.wav", pair[0]), write_audio("out/good.wav", pair[1])
    write_audio("out/crashed.wav", 0 * noisy)
    for name in ("alone", "mute", "twice", "unreadable"):
        write_audio(f"out/{name}.wav", noisy)
    for name in ("good.FLAC", "twice.wav", "twice.flac"):
        write_audio(f"clean/{name}", clean)
    write_audio("clean/mute.wav", 0 * clean)
    Path("clean/unreadable.wav").write_text("no")

    table = score("out", reference="clean").set_index("degraded")
    assert_row(table.loc["out/good.wav"], clean, noisy)
    assert_close(
        table.loc["out/crashed.wav", ["stoi", "estoi", "ni_stoi"]], [0, 0, np.nan], equal_nan=True
    )
    causes = {
        "alone": "no reference",
        "mute": "reference signal is silent",
        "twice": "more than one",
        "unreadable": "reference file is corrupt",
    }
    for name, cause in causes.items():
        row = table.loc[f"out/{name}.wav"]
        assert cause in row.error
        assert_close(
            [row.stoi, row.ni_stoi], [np.nan, table.ni_stoi["out/good.wav"]], 0, equal_nan=True
        )


def test_pairing_by_relative_path(write_audio, pairs):
    for talker, x, y in zip("abc", *pairs, strict=True):
        write_audio(f"clean/{talker}/take.1.flac", x)
        write_audio(f"out/{talker}/take.1.wav", y)
    write_audio("clean/a/take.2.flac", pairs[0][2])
    references = [f"clean/{talker}/take.1.flac" for talker in "abc"]
    assert score("out", reference="clean").reference.tolist() == references
    assert score("out/b/take.1.wav", reference="clean").reference.tolist() == references[1:2]


def test_two_channels(write_audio, pair):
    x, y = pair
    clean = write_audio("clean.wav", x)
    binaural = write_audio("ears.wav", np.stack([y, 0.8 * x + 0.2 * y], 1))
    stereo_reference = write_audio("both.wav", np.stack([x, 0.3 * np.roll(x, 12)], 1))
    for reference, options, channel, signals in [
        ("clean.wav", {}, 1, (clean, binaural[:, 1])),
        ("clean.wav", {"channel": 0}, 0, (clean, binaural[:, 0])),
        ("both.wav", {"channel": 0}, 0, (stereo_reference[:, 0], binaural[:, 0])),
        (
            "both.wav",
            {"channel": 1},
            1,
            (stereo_reference[12:, 1], binaural[:-12, 1]),
        ),  # it is shifted
    ]:
        row = score("ears.wav", reference=reference, **options).iloc[0]
        assert row.channel == channel
        assert_row(row, *signals)
    assert "`channel`" in score("clean.wav", reference="both.wav").error[0]
    assert "channel" not in score("clean.wav")


def test_channels_with_different_talkers_are_not_scored_as_binaural(write_audio, pairs):
    (x, y), rng = pairs, np.random.default_rng(0)
    reverberant = [reverberate(x[0], room_response(0.6, 16000, rng), 0) for _ in range(2)]
    references = {
        "talkers": x[:2],
        "ears": np.stack(reverberant),
        "deaf": np.stack([1e-4 * rng.normal(size=48000), x[0]]),
        "two": x[:2] + 0.1 * x[1::-1],
    }
    for name, stereo_reference in references.items():
        write_audio(f"x/{name}.wav", stereo_reference.T / 4)
        write_audio(f"y/{name}.wav", (stereo_reference + y[:2] - x[:2]).T / 4)
    errors = score("y", reference="x", metrics="stoi").error
    assert errors[:2].isna().all()
    assert errors[2:].str.contains("different talkers.*`channel`").tolist() == [True, True]
    assert score("y/talkers.wav", reference="x", channel=1).error.isna().all()


def test_link_to_a_missing_directory_gets_an_error_row(write_audio, pair):
    write_audio("in/a.wav", pair[1])
    Path("in/part2").symlink_to("unmounted")
    Path("in/notes.txt").symlink_to("gone.txt")
    table = score("in")
    assert table.degraded.tolist() == ["in/a.wav", "in/part2"]
    assert "link whose target is missing" in table.error[1]


def test_more_than_two_channels_require_the_channel_option(write_audio, pairs):
    array = write_audio("array.wav", pairs[1].T)
    assert "`channel`" in score("array.wav").error[0]
    assert "no channel 3" in score("array.wav", channel=3).error[0]
    assert_close(
        score("array.wav", channel=2).ni_stoi,
        compute_expected_score("ni_stoi", array[:, 2], array[:, 2]),
    )


@pytest.mark.parametrize("lag_samples", [0, 800])
def test_each_file_is_resampled_from_its_source_rate(write_audio, pair, lag_samples):
    clean = write_audio("clean.wav", resample_poly(pair[0], 3, 1), 48000)
    noisy = write_audio("noisy.wav", np.pad(pair[1], (lag_samples, 0)))
    row = score("noisy.wav", reference="clean.wav").iloc[0]
    x = pystoi.utils.resample_oct(clean, 10000, 48000)
    y = pystoi.utils.resample_oct(noisy[lag_samples:], 10000, 16000)
    assert_close([row.stoi, row.estoi], [pystoi.stoi(x, y, 10000, extended) for extended in (0, 1)])
    assert_close(
        [row.ni_stoi, row.get("lag_ms", 0)],
        [compute_expected_score("ni_stoi", noisy, noisy), lag_samples / 16],
    )
