"""The manifests of NeMo, Lhotse and Kaldi, and manifests under gzip."""

import gzip
import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxstoi
from tests.support.oracles import assert_close, compute_expected_score

RATE = 16000


def score(*arguments, **options):
    return jaxstoi.score(*arguments, **{"metrics": "stoi"} | options)


def write_json_lines(path, records):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_nemo_manifest(path, directory, **durations):
    records = [
        {"audio_filepath": f"{directory}/{n}.wav", "duration": d} for n, d in durations.items()
    ]
    return write_json_lines(path, records)


@pytest.fixture
def compute_stoi(write_audio, pairs):
    """Write 3 s pairs a, b and c, and `ab` with a and b as channels. Return a pystoi scorer."""
    signals = {
        name: (write_audio(f"clean/{name}.wav", x), write_audio(f"noisy/{name}.wav", y))
        for name, x, y in zip("abc", *pairs, strict=True)
    }
    for directory, batch in zip(("clean", "noisy"), pairs, strict=True):
        write_audio(f"stereo_{directory}/ab.wav", batch[:2].T)

    def compute_stoi(name, start=0, stop=3):
        span = slice(round(start * RATE), round(stop * RATE))
        return compute_expected_score("stoi", *(signal[span] for signal in signals[name]))

    return compute_stoi


@pytest.mark.parametrize("other_row", [{}, {"offset": 1}])
def test_duration_without_offset_does_not_depend_on_other_rows(compute_stoi, other_row):
    record = {"audio_filepath": "noisy/a.wav", "duration": 2}
    write_json_lines("nemo.json", [record, record | other_row])
    table = score("nemo.json", reference="clean", output="scores.csv")
    assert_close([table["stoi"][0], score("scores.csv")["stoi"][0]], [compute_stoi("a", 0, 2)] * 2)
    # Outside NeMo's manifests, a duration alone is metadata.
    record = {"degraded": "noisy/a.wav", "duration": 2}
    table = score(write_json_lines("a.jsonl", [record, record | other_row]), reference="clean")
    assert_close(table["stoi"][0], compute_stoi("a"))


def test_rounded_duration_selects_the_whole_file(compute_stoi, write_audio, pairs):
    write_nemo_manifest("nemo.json", "noisy", a=2.95, b=3.4, c=3.6)
    table = score("nemo.json", reference="clean")
    assert_close(table["stoi"], [compute_stoi("a"), compute_stoi("b"), np.nan], equal_nan=True)
    assert table["window_end"][:2].isna().all()
    assert table["error_code"][2] == "output:past_end"
    # A truncated output with a matching `duration` must still cover its entire reference.
    write_audio("noisy/a.wav", pairs[1][0][: 2 * RATE])
    table = score(write_nemo_manifest("cut.json", "noisy", a=2.0), reference="clean")
    assert table["error_code"][0] == "output:low_coverage"


def test_manifest_of_references_has_durations(compute_stoi, write_audio, pairs):
    write_audio("noisy/b.wav", pairs[1][1][: 2 * RATE])
    write_nemo_manifest("references.json", "clean", a=2.95, b=2.0, c=3.6)
    for outputs in ("noisy", write_nemo_manifest("outputs.json", "noisy", a=3.0, b=2.0, c=3.0)):
        table = score(outputs, reference="references.json")
        assert_close(table["stoi"][:2], [compute_stoi("a"), compute_stoi("b", 0, 2)])
        assert (table["reference"][0], table["degraded"][0]) == ("clean/a.wav", "noisy/a.wav")
        assert table["error_code"][2] == "reference:past_end"


@pytest.mark.parametrize("is_result_table", [False, True])
def test_compare_joins_durations_and_whole_files(compute_stoi, is_result_table):
    systems = {
        "nemo": write_nemo_manifest("nemo.json", "noisy", a=2.95, b=3.0, c=9),
        "files": "noisy",
    }
    if is_result_table:
        systems = {name: score(source, reference="clean") for name, source in systems.items()}
    result = jaxstoi.compare(systems, reference="clean", metrics="stoi")
    a, b, c = map(compute_stoi, "abc")
    assert_close(result.summary["mean"], [(a + b) / 3, (a + b + c) / 3])


def test_resume_detects_a_changed_duration(compute_stoi):
    for duration in (3, 2):
        write_nemo_manifest("nemo.json", "noisy", a=duration)
        table = score("nemo.json", reference="clean", output="scores.csv", resume=True)
        assert_close(table["stoi"], compute_stoi("a", 0, duration))


def test_tarred_set_gives_its_manifests_segments(compute_stoi):
    records = [
        {"audio_filepath": "a.wav", "duration": 2.0, "shard_id": 0},
        {"audio_filepath": "a-sub1.wav", "offset": 1.0, "duration": 2.0, "shard_id": 0},
        {"audio_filepath": "b.flac", "duration": 2.99, "shard_id": 1},  # it was transcoded
    ]
    for shard_id, name in enumerate("ab"):
        rows = [record for record in records if record["shard_id"] == shard_id]
        write_json_lines(f"sets/bucket1/sharded_manifests/manifest_{shard_id}.json", rows)
        with tarfile.open(f"sets/bucket1/audio_{shard_id}.tar", "w") as shard:
            shard.add(f"noisy/{name}.wav", f"{name}.wav")
    scores = [compute_stoi("a", 0, 2), compute_stoi("a", 1, 3), compute_stoi("b")]
    assert_close(score("sets/bucket1", reference="clean")["stoi"], scores)
    manifest = write_json_lines("sets/bucket1/tarred_audio_manifest.json", records)
    for source, rows in {
        manifest: slice(3),
        "sets": slice(3),
        "sets/bucket1/audio_{0..1}.tar": slice(3),
        "sets/bucket1/audio_0.tar": slice(2),
        "sets/bucket1/sharded_manifests/manifest_1.json": slice(2, 3),
    }.items():
        table = score(source, reference="clean", output="scores.csv", overwrite=True)
        assert_close([table["stoi"], score("scores.csv")["stoi"]], [scores[rows]] * 2)
        assert table["utterance"].tolist() == ["a", "a", "b"][rows]
    assert_close(score("sets", reference=manifest)["stoi"], [1, 1, 1])
    Path("sets/bucket1/audio_1.tar").unlink()
    assert "shard that is missing" in score("sets/bucket1", reference="clean")["error"][2]


def test_shard_id_without_shards_is_metadata(compute_stoi):
    write_json_lines("nemo.json", [{"audio_filepath": "noisy/a.wav", "shard_id": 0}])
    assert_close(score("nemo.json", reference="clean")["stoi"], compute_stoi("a"))


def test_kaldi_segment_selects_its_channel(compute_stoi):
    Path("wav.scp").write_text("ab stereo_noisy/ab.wav\nc noisy/c.wav\n")
    Path("segments").write_text("u ab 1 3 1\nv ab 0 2 0\nw c 0 -1 0\nx ab 0 2 2\ny c 0 2 1\n")
    scores = [compute_stoi("b", 1, 3), compute_stoi("a", 0, 2), compute_stoi("c")]
    references = [f"{'stereo_clean/ab' if key in 'uvx' else 'clean/c'}.wav" for key in "uvwxy"]
    for table in (score("wav.scp", reference=references, output="out/a.csv"), score("out/a.csv")):
        assert_close(table["stoi"][:3], scores)
        assert table["error_code"][3:].tolist() == ["output:channel_count"] * 2
    assert_close(
        score("stereo_noisy/ab.wav::channel=1", reference="clean/b.wav")["stoi"], compute_stoi("b")
    )
    Path("segments").write_text("u ab 1 3 left\n")
    with pytest.raises(ValueError, match="the channel of u must be an integer"):
        score("wav.scp")


def test_script_line_may_have_a_sample_rate(compute_stoi):
    Path("2024 takes").symlink_to("noisy")
    Path("a.scp").write_text(
        "a 16000 noisy/a.wav\nb 2024 takes/b.wav\nc\t16000\t2024 takes/c.wav\n"
    )
    assert_close(score("a.scp", reference="clean")["stoi"], list(map(compute_stoi, "abc")))


def make_recording(name, *sources, **fields):
    """Return a Lhotse recording. Each of `sources` is a path and its channel IDs."""
    sources = [{"type": "file", "channels": ids, "source": path} for path, ids in sources]
    return {"id": name, "sources": sources, "sampling_rate": RATE, "duration": 3.0, **fields}


def make_cut(name, recording, start=0, duration=3.0, channel=0, **fields):
    cut = {"id": name, "start": start, "duration": duration, "channel": channel, "supervisions": []}
    return cut | {"recording": recording, "type": "MonoCut"} | fields


def test_lhotse_cuts_select_their_channel_and_window(compute_stoi):
    mono = make_recording("a", ("noisy/a.wav", [0]))
    stereo = make_recording("ab", ("stereo_noisy/ab.wav", [4, 5]))
    two_files = make_recording("ac", ("noisy/a.wav", [0]), ("noisy/c.wav", [1]))
    supervisions = [
        {"start": 1, "text": "two", "speaker": "s"},
        {"start": 0, "text": "one", "speaker": "s"},
    ]
    command = mono | {"sources": [{"type": "command", "channels": [0], "source": "touch ran"}]}
    cuts = [
        make_cut("1", mono, 1, 2, supervisions=supervisions, custom={"snr": 5}),
        make_cut("2", stereo, channel=5),
        make_cut("3", two_files, 0, 2, channel=1),
        make_cut("4", mono | {"transforms": [{"name": "Speed", "kwargs": {"factor": 1.1}}]}),
        {"id": "5", "tracks": [{"cut": make_cut("1", mono)}], "type": "MixedCut"},
        make_cut("6", two_files, channel=[0, 1], type="MultiCut"),
        make_cut("7", command),
        make_cut("8", mono, 1, 2.6),
    ]
    references = [f"clean/{name}.wav" for name in "abcaaaaa"]
    original_table = score(
        write_json_lines("lists/cuts.jsonl", cuts), reference=references, output="a.csv"
    )
    assert original_table.loc[0, ["utterance", "text", "speaker", "snr"]].tolist() == [
        "1",
        "one two",
        "s",
        5,
    ]
    causes = ["Speed", "MixedCut", "several_files", "never run", "past the file's end"]
    for table in (original_table, score("a.csv")):
        assert_close(
            table["stoi"][:3], [compute_stoi("a", 1, 3), compute_stoi("b"), compute_stoi("c", 0, 2)]
        )
        assert all(cause in error for cause, error in zip(causes, table["error"][3:], strict=True))
    assert not Path("ran").exists()
    with pytest.raises(ValueError, match="row 2 is not a Lhotse cut or recording"):
        score(
            write_json_lines(
                "bad.jsonl", [cuts[0], {"id": "9", "type": "MonoCut", "recording": mono}]
            )
        )


def test_lhotse_manifests_are_paired_with_directories(compute_stoi):
    recordings = [make_recording(name, (f"noisy/{name}.wav", [0])) for name in "abc"]
    cuts = [make_cut(f"{recording['id']}-0", recording, 1, 2) for recording in recordings]
    table = score(write_json_lines("cuts.jsonl", cuts), reference="clean")
    assert_close(table["stoi"], [compute_stoi(name, 1, 3) for name in "abc"])
    systems = {"lhotse": write_json_lines("recordings.jsonl", recordings), "files": "noisy"}
    result = jaxstoi.compare(systems, reference="clean", metrics="stoi")
    assert_close(result.scores["stoi"], list(map(compute_stoi, "abcabc")))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "degraded,id\nnoisy/a.wav,007\n"),
        ("a.txt", "noisy/a.wav\n"),
        ("a.jsonl", '{"degraded": "noisy/a.wav"}\n'),
        ("a.json", '\n [\n  {"degraded": "noisy/a.wav"}\n]'),
        ("wav.scp", "a noisy/a.wav\n"),
    ],
)
def test_manifest_may_be_compressed_with_gzip(compute_stoi, name, text):
    (path := Path(f"{name}.gz")).write_bytes(gzip.compress(text.encode()))
    assert_close(score(path, reference="clean")["stoi"], compute_stoi("a"))
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(ValueError, match=f"{path} is not an intact gzip file"):
        score(path)


@pytest.mark.parametrize("column", ["audio", "degraded"])
def test_cells_with_only_a_path_are_read_from_it(compute_stoi, column):
    Path("set").mkdir()
    table = pd.DataFrame({column: [{"path": "../noisy/a.wav"}], "photo": [{"path": "a.jpg"}]})
    table.to_parquet("set/a.parquet")
    table.to_parquet("noisy/a.parquet")
    for source in ("set/a.parquet", "set", pd.DataFrame({column: [{"path": "noisy/a.wav"}]})):
        assert_close(score(source, reference=["clean/a.wav"])["stoi"], compute_stoi("a"))
    assert len(score("noisy", reference="clean")) == 3
