"""Corpus storage formats: lists, Kaldi, NeMo, tar, zip and Parquet."""

import io
import json
import shutil
import tarfile
import time
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import jaxstoi
from benchmarks import material, stored_forms
from benchmarks.stored_forms import FORMS, PAIR
from jaxstoi.cli import app
from jaxstoi.corpus import scheduling
from jaxstoi.corpus.loading import load_recordings
from jaxstoi.corpus.preprocessing import workers
from jaxstoi.io.audio import decoding
from jaxstoi.io.containers import access, members, parquets
from tests.support.oracles import assert_close, compute_expected_score

datasets = pytest.importorskip("datasets")
webdataset = pytest.importorskip("webdataset")
pytest.importorskip("kaldiio")

PAIR_COUNT = 12


def score(*arguments, **options):
    return jaxstoi.score(*arguments, **{"metrics": "stoi"} | options)


def run_command_line(line, expected_exit_code=0):
    result = CliRunner().invoke(app, line.split())
    assert result.exit_code == expected_exit_code, result.output
    return result


def write_corpus(directory, pair, pair_count):
    """Write `pair_count` distinct 1 s excerpts of `pair`, and return the first expected scores."""
    (x, y), rng = pair, np.random.default_rng(0)
    starts, sizes = rng.integers(4000, 24000, pair_count), rng.integers(14000, 18000, pair_count)
    spans = [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]
    material.write_pairs(directory, ((x[span], y[span]) for span in spans))
    files = (sorted((directory / side).iterdir())[:PAIR_COUNT] for side in ("clean", "noisy"))
    return [
        compute_expected_score("stoi", *(soundfile.read(f)[0] for f in pair_paths))
        for pair_paths in zip(*files, strict=True)
    ]


@pytest.fixture(scope="module")
def large_corpus(tmp_path_factory, pair):
    directory = tmp_path_factory.mktemp("large")
    first_scores = write_corpus(directory, pair, 2000)
    scores = score(**stored_forms.write_directories(directory))["stoi"]
    assert_close(scores[:PAIR_COUNT], first_scores)
    return directory, scores


@pytest.fixture
def expected_scores(tmp_path, monkeypatch, pair):
    """Write a small corpus in a new working directory, and return pystoi's scores."""
    monkeypatch.chdir(tmp_path)
    return np.array(write_corpus(Path(), pair, PAIR_COUNT))


@pytest.fixture(params=["tar", "tar.gz", "parquet"])
def sharded_corpus(request, expected_scores):
    """Write the small corpus as three shards. Return the arguments of `score` and their paths."""
    if request.param == "parquet":
        arguments = stored_forms.write_parquet_shards(Path(), rows_per_shard=4, row_group_size=2)
    else:
        arguments = stored_forms.write_tar_shards(Path(), request.param, rows_per_shard=4)
    return arguments, sorted(Path(request.param).iterdir())


@pytest.fixture
def decoded_names(monkeypatch):
    """A list that records the name of each file or member that is decoded."""
    names, open_source = [], decoding._open_source
    monkeypatch.setattr(
        decoding, "_open_source", lambda *a: names.append(a[0].name) or open_source(*a)
    )
    return names


def read_flac(index, side="noisy"):
    return Path(side, f"{index:06}.flac").read_bytes()


@pytest.mark.parametrize("form", list(FORMS)[1:])
def test_2000_utterances_score_the_same_in_each_storage_format(large_corpus, form, tmp_path):
    directory, scores = large_corpus
    table = score(**FORMS[form](directory), output=tmp_path / "scores.csv")
    assert table["error"].isna().all()
    assert_close(table["stoi"], scores, 1e-6)
    if "number" in table:
        assert table["number"].tolist() == list(range(2000))
        assert table["utterance"].tolist() == [f"{n:06}" for n in range(2000)]
    assert (tmp_path / "scores.csv").stat().st_size < 2000 * 400

    # A reordered subset of the result table can be scored again.
    pd.read_csv(tmp_path / "scores.csv")[::-97].to_csv(tmp_path / "some.csv", index=False)
    assert_close(score(tmp_path / "some.csv")["stoi"], scores[::-97], 1e-6)


def test_outputs_and_references_may_be_stored_differently(expected_scores):
    directory = Path()
    tars = stored_forms.write_tar_shards(directory, rows_per_shard=5)
    parquet = stored_forms.write_parquet_shards(directory, rows_per_shard=7)
    kaldi = stored_forms.write_kaldi_segments(directory)
    arks = stored_forms.write_kaldi_archives(directory)
    with zipfile.ZipFile("all.zip", "w") as archive:
        for file in [*directory.glob("noisy/*"), *directory.glob("clean/*")]:
            archive.write(file, f"set/{file}")
        archive.writestr("__MACOSX/set/noisy/._000000.flac", b"junk")
    outputs = ["noisy", f"{tars['degraded']}::noisy", "parquet::noisy", kaldi["degraded"]]
    references = ["clean", "all.zip::set/clean", kaldi["reference"], arks["reference"]]
    for degraded in [*outputs, "all.zip::set/noisy"]:
        for reference in [*references, f"{parquet['degraded']}::clean"]:
            table = score(degraded, reference=reference)
            assert_close(sorted(table["stoi"]), sorted(expected_scores))
    table = score("noisy", reference="tar", columns={"reference": "clean.flac"})
    assert_close(table["stoi"], expected_scores)
    assert_close(
        score(table["degraded"][3], reference=table["reference"][3])["stoi"], expected_scores[3]
    )


def test_kaldi_ids_columns_and_commands(expected_scores):
    Path("data").mkdir()
    Path("ref").mkdir()
    lines = [
        "b noisy/000000.flac",
        "a\tnoisy/000001.flac",
        "007 touch ran; cat noisy/000002.flac |",
    ]
    Path("data/wav.scp").write_text("\r\n".join(lines), encoding="utf-8-sig")
    Path("data/text").write_text('a she said "no\nb\n')
    Path("data/utt2spk").write_text("a 103\nb 19\n007 19\n")
    Path("ref/spk1.scp").write_text("a clean/000001.flac\nb clean/000000.flac\nc clean/000005.flac")
    table = score("data", reference="ref/spk1.scp", output="out/scores.csv")
    assert_close(table["stoi"], [*expected_scores[:2], np.nan], equal_nan=True)
    assert table["utterance"].tolist() == ["b", "a", "007"]
    assert (table["speaker"].tolist(), table["text"][1]) == ([19, 103, 19], 'she said "no')
    assert table.attrs["inputs"][0]["first_missing"] == ["clean/000005.flac"]
    for errors in (table["error"], score("out/scores.csv")["error"]):
        assert "commands are never run" in errors[2]
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("segments", "cause"),
    [
        ("u a 0 1\nu a 1 2", "line 2: u is there a second time"),
        ("u a 2 1", "a start and a later end"),
        ("u a 0 1\nv b 0 1", "the recording b of v is not listed"),
        ("u b 0 1", "names none of the recordings"),
    ],
)
def test_invalid_kaldi_segments_raise(expected_scores, segments, cause):
    Path("wav.scp").write_text("a noisy/000000.flac")
    Path("segments").write_text(segments)
    with pytest.raises(ValueError, match=cause):
        score("wav.scp", reference="clean")


@pytest.mark.parametrize(
    "write_corpus_form", [stored_forms.write_kaldi_segments, stored_forms.write_nemo_manifest]
)
def test_a_recording_is_decoded_once_for_many_segments(
    expected_scores, decoded_names, write_corpus_form, monkeypatch
):
    monkeypatch.setattr(scheduling, "_MIN_GROUP_SIZE", 1)
    assert_close(score(**write_corpus_form(Path()), align="never")["stoi"], expected_scores)
    assert len(decoded_names) == 2


def test_audio_column_of_lists_and_manifests_is_detected(expected_scores):
    Path("lists").mkdir()
    Path("lists/a.lst").write_text('# two files\nnoisy/000001.flac\n\n"noisy\\000000.flac"\n')
    assert_close(score("lists/a.lst", reference="clean")["stoi"], expected_scores[[1, 0]])
    Path("one.csv").write_text("My files\nText;Path\nhello;noisy/000002.flac\n")
    assert_close(score("one.csv", reference="clean")["stoi"], expected_scores[2])
    Path("two.csv").write_text("mix,target,reference\nnoisy/000003.flac,clean/000003.flac,hello\n")
    table = score("two.csv", columns={"degraded": "MIX", "reference": "target"})
    assert (table["manifest_reference"][0], table["mix"][0]) == ("hello", "noisy/000003.flac")
    assert_close(table["stoi"], expected_scores[3])
    Path("bare.csv").write_text("noisy/000003.flac,clean/000003.flac\n")
    for line, cause in {
        "two.csv": "several columns of audio: mix, target. Name one with --column degraded=NAME",
        "two.csv --column degraded=out": "no column 'out'; its columns are mix, target, reference",
        "two.csv --column output=mix": "--column takes degraded=NAME or reference=NAME",
        "noisy --column degraded=mix": "noisy has no columns",
        "bare.csv": "no header",
        "tar/x-{0..3}.tar": "no such file or directory",
    }.items():
        assert cause in run_command_line(f"score {line}", 2).output


def test_webdataset_fields_are_metadata_only(expected_scores):
    metadata = {
        "reference": "a transcript",
        "offset": 90.0,
        "duration": 0.1,
        "tags": ["a"],
        "id": "07",
    }
    with webdataset.TarWriter("a.tar") as shard:
        shard.write(
            {"__key__": "x/000000", "flac": read_flac(0), "json": metadata, "txt": "hi", "cls": 3}
        )
        shard.write({"__key__": "x/000001", "wav": read_flac(1), "json": b"{broken"})
    table = score("a.tar", reference="clean", output="a.csv")
    row = table.iloc[0]
    assert row[["manifest_reference", "tags", "id", "txt", "cls"]].tolist() == [
        *("a transcript", ["a"], "07", "hi", 3)
    ]
    assert (row["degraded"], table["json"][1]) == ("a.tar::x/000000.flac", "{broken")
    assert_close([table["stoi"], score("a.csv")["stoi"]], [expected_scores[:2]] * 2)


@pytest.mark.parametrize(
    "tar_format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT]
)
def test_every_audio_file_of_a_plain_archive_gets_a_row(expected_scores, tar_format):
    names = ["./snr2.5_a.flac", "snr2.5_b.flac", "Mr.Smith.flac", f"{'é' * 45}/{'x' * 60}.flac"]
    with tarfile.open("a.tar", "w", format=tar_format) as archive:
        for index, name in enumerate([*names, names[1]]):
            archive.add(f"noisy/{index:06}.flac", name)
        for name, target in [("in.flac", "Mr.Smith.flac"), ("out.flac", "clean/000000.flac")]:
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, target
            archive.addfile(link)
    with tarfile.open("b.tar", "w") as archive:
        archive.add("noisy/000000.flac", "other.flac")
    Path("joined.tar").write_bytes(Path("a.tar").read_bytes() + Path("b.tar").read_bytes())
    references = [f"clean/{index:06}.flac" for index in [0, 4, 2, 3, 2, 0]]
    table = score("a.tar", reference=references)
    assert_close(table["stoi"], [*expected_scores[[0, 4, 2, 3, 2]], np.nan], equal_nan=True)
    assert table["degraded"][3] == f"a.tar::{names[3]}"
    assert "is a link" in table["error"][5]
    assert len(load_recordings("joined.tar")) == 7


@given(sizes=st.lists(st.integers(0, 1500), max_size=5), kept_fraction=st.floats(0, 1))
def test_truncated_tar_is_detected_and_its_members_are_indexed(
    tmp_path_factory, sizes, kept_fraction
):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for member_index, size in enumerate(sizes):
            entry = tarfile.TarInfo(f"{'n' * 60 * member_index}.wav")
            entry.size = size
            archive.addfile(entry, io.BytesIO(b"x" * size))
        end = int(kept_fraction * archive.offset)
    entries = tarfile.open(fileobj=io.BytesIO(buffer.getvalue())).getmembers()  # noqa: SIM115
    (path := tmp_path_factory.mktemp("cut") / "a.tar").write_bytes(buffer.getvalue()[:end])
    index = access.scan_container(str(path))
    assert "cut short" in str(index.error)
    actual = {name: location[1:3] for name, location in index.locations.items()}
    assert actual == {e.name: (e.offset_data, e.size) for e in entries if e.offset_data <= end}


def test_corrupt_shard_fails_only_its_rows_and_resumes_after_repair(
    sharded_corpus, expected_scores, decoded_names
):
    arguments, (_, middle, _) = sharded_corpus
    intact_content = middle.read_bytes()
    middle.write_bytes(intact_content[: len(intact_content) // 2])
    table = score(**arguments, output="scores.csv")
    assert_close(table["stoi"].iloc[np.r_[:4, -4:0]], expected_scores[np.r_[:4, -4:0]])
    failed = table.dropna(subset="error")
    assert len(failed)
    assert failed["degraded"].str.startswith(str(middle)).all()
    assert "damaged" in failed["error"].iloc[-1]

    middle.write_bytes(intact_content)
    decoded_names.clear()
    assert_close(score(**arguments, output="scores.csv", resume=True)["stoi"], expected_scores)
    assert len(decoded_names) == 2 * 4
    assert_close(score(**arguments, output="scores.csv", resume=True)["stoi"], expected_scores)
    assert len(decoded_names) == 2 * 4
    with pytest.raises(ValueError, match="the list of inputs"):
        swapped = {"degraded": "clean", "reference": "noisy"}
        score(arguments["degraded"], columns=swapped, output="scores.csv", resume=True)


def test_shards_from_a_list_of_paths_are_assigned_to_one_host_each(sharded_corpus, expected_scores):
    _, shards = sharded_corpus
    listing = load_recordings(shards, columns=PAIR)
    shares = [
        scheduling.select_host_share(listing, np.arange(PAIR_COUNT), host, 2) for host in (0, 1)
    ]
    assert [share.tolist() for share in shares] == [[0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7]]
    assert len(listing.inputs) == 1
    assert "several columns of audio" in run_command_line(f"score {shards[0]}", 2).output


def test_compare_and_fit_model_take_shards(sharded_corpus, expected_scores):
    arguments, shards = sharded_corpus
    Path("noisy/000003.flac").unlink()
    systems = {
        "a": f"{arguments['degraded']}::noisy",
        "b": f"{shards[0].parent}::clean",
        "c": "noisy",
    }
    result = jaxstoi.compare(systems, reference=systems["b"], metrics="stoi")
    assert_close(
        result.summary["mean"],
        [expected_scores.mean(), 1, (expected_scores.sum() - expected_scores[3]) / PAIR_COUNT],
    )
    del systems["c"]
    result = jaxstoi.compare(systems, columns={"reference": "clean"}, metrics="stoi")
    assert_close(result.summary["mean"], [expected_scores.mean(), 1])

    assert not run_command_line(
        f"fit-model {arguments['degraded']} --column reference=clean -qo m.st"
    ).output
    signals = [soundfile.read(path)[0] for path in sorted(Path("clean").iterdir())]
    fitted = jaxstoi.SpeechModel.fit(signals, 16000).components
    assert_close(jaxstoi.SpeechModel.load("m.st").components, fitted)


def test_compare_joins_kaldi_segments_and_files(expected_scores):
    kaldi = stored_forms.write_kaldi_segments(Path())
    for reference in (kaldi["reference"], "clean"):
        systems = {"segments": kaldi["degraded"], "files": "noisy"}
        result = jaxstoi.compare(systems, reference=reference, metrics="stoi")
        assert_close(result.scores["stoi"], [*expected_scores, *expected_scores])


def test_parquet_cells_of_every_kind(expected_scores):
    samples = soundfile.read("noisy/000002.flac", dtype="float32")[0]
    cells = [
        {"bytes": read_flac(0), "path": None},
        {"bytes": None, "path": "../noisy/000001.flac"},
        None,
        {"bytes": b"not audio", "path": "a.wav"},
    ]
    table = datasets.Dataset.from_dict(
        {"audio": cells, "photo": [cells[0]] * 4, "id": [*"abcd"], "reference": ["words"] * 4}
    )
    table = table.cast_column("audio", datasets.Audio()).cast_column("photo", datasets.Image())
    Path("set").mkdir()
    table.to_parquet("set/a.parquet", 3)
    decoded_columns = {"audio": [{"array": samples, "sampling_rate": 16000}], "id": ["e"]}
    datasets.Dataset.from_dict(decoded_columns).to_parquet("set/b.parquet")
    references = [f"clean/{index:06}.flac" for index in (0, 1, 0, 0, 2)]
    for _ in range(2):  # the second run finds the first run's table among the shards
        result = score("set", reference=references, output="set/out.parquet", overwrite=True)
        assert_close(
            result["stoi"],
            [*expected_scores[:2], np.nan, np.nan, expected_scores[2]],
            equal_nan=True,
        )
    assert result["utterance"].tolist() == [*"abcde"]
    assert list(result)[list(result).index("error") + 1 :] == [
        "utterance",
        "id",
        "manifest_reference",
    ]


def test_reordered_references_need_few_passes(expected_scores, monkeypatch):
    stored_forms.write_parquet_shards(Path())
    passes, iterate_batches = [], parquets.iterate_batches
    monkeypatch.setattr(
        parquets, "iterate_batches", lambda *a: passes.append(a) or iterate_batches(*a)
    )
    order = np.random.default_rng(0).permutation(PAIR_COUNT)
    rows = {
        role: [f"parquet/train-00000.parquet::{c}/{n}" for n in order] for role, c in PAIR.items()
    }
    assert_close(score(pd.DataFrame(rows), align="never")["stoi"], expected_scores[order])
    assert len(passes) <= 2 * workers.count_cores()

    table = load_recordings(pd.DataFrame(rows))
    requested_members = [table.locate(address).source for address in rows["degraded"]]
    for max_cached_bytes, max_pass_count in [(2**28, 1), (0, PAIR_COUNT)]:
        monkeypatch.setattr(access, "_MAX_CACHED_BYTES", max_cached_bytes)
        reader = access.MemberReader(requested_members)
        passes.clear()
        assert list(map(reader.read_member, requested_members)) == list(map(read_flac, order))
        assert len(passes) <= max_pass_count


def test_a_member_past_the_limit_is_not_inflated(expected_scores, monkeypatch):
    monkeypatch.setattr(members, "MAX_MEMBER_BYTES", 2**20)
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("000000.flac", read_flac(0))
        for name in ("honest.wav", "lying.wav"):
            archive.writestr(name, bytes(2**22))
        archive.getinfo("lying.wav").file_size = 100
        archive.getinfo("honest.wav").header_offset += 1  # so reading it would fail otherwise
        archive.writestr("other.flac", read_flac(0), zipfile.ZIP_LZMA)
    errors = score("a.zip", reference="clean/000000.flac")["error"]
    assert errors[0] is None
    causes = ["has 4 MiB, and the limit in a shard is 1 MiB", "size or checksum", "Deflate"]
    assert all(cause in error for cause, error in zip(causes, errors[1:], strict=True))


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3"])
def test_a_long_member_gets_its_files_score(expected_scores, pair, suffix, monkeypatch):
    monkeypatch.setattr(decoding, "_MAX_IN_MEMORY_SAMPLES", 20000)
    Path("long").mkdir()
    soundfile.write(f"long/a.{suffix}", pair[1], 16000)
    shutil.make_archive("long", "tar", "long")
    expected = compute_expected_score("ni_stoi", pair[0], soundfile.read(f"long/a.{suffix}")[0])
    assert_close(score("long.tar", metrics="ni_stoi")["ni_stoi"], expected)


def test_a_shard_that_changes_during_the_run_gives_error_rows(sharded_corpus):
    arguments, shards = sharded_corpus
    listing = load_recordings(arguments["degraded"], columns=PAIR)
    time.sleep(0.02)
    shards[0].write_bytes(shards[1].read_bytes())
    errors = score(listing)["error"]
    assert errors[:4].str.contains("changed while").all()
    assert errors[4:].isna().all()


@pytest.mark.parametrize(("hop", "starts"), [(0.5, [0, 0.5, 1]), (0.7, [0, 0.7]), (2, [0, 2])])
def test_overlapping_windows(pair, write_audio, hop, starts):
    x, y = write_audio("x.wav", pair[0]), write_audio("y.wav", pair[1])
    result = run_command_line(f"score y.wav -r x.wav -m stoi --window 2 --hop {hop} --quiet")
    assert not result.stderr
    table = pd.read_csv(io.StringIO(result.stdout))
    ends = [*(start + 2 for start in starts[:-1]), 3]
    assert_close(table[["window_start", "window_end"]].T, [starts, ends])
    spans = [slice(round(16000 * a), round(16000 * b)) for a, b in zip(starts, ends, strict=True)]
    assert_close(
        table["stoi"], [compute_expected_score("stoi", x[span], y[span]) for span in spans]
    )
    assert "--hop needs a --window" in run_command_line(f"score y.wav --hop {hop}", 2).output


def test_numeric_metadata_is_parsed_and_written_back_verbatim(expected_scores):
    cells = {
        "whole": ["-5", "10"],
        "gap": ["", "3"],
        "mixed": ["5", "2.5"],
        "real": ["1e-07", "2.0"],
        "zeros": ["007", "8"],
        "padded": ["0.50", "0.25"],
        "both": ["5", "5.0"],
        "words": ["nan", "1"],
        "huge": ["1" * 30, "1"],
    }
    pd.DataFrame({"degraded": "noisy/000000.flac", **cells}).to_csv("a.csv", index=False)
    table = score("a.csv", reference="clean", output="out.csv")
    assert [table[name].dtype.kind for name in cells] == [*"iiffOOOOO"]
    assert table["mixed"].tolist() == [5, 2.5]
    printed = io.StringIO(run_command_line("score a.csv -r clean -m stoi").stdout)
    for written in ("out.csv", printed):
        assert pd.read_csv(written, dtype=str, na_filter=False)[[*cells]].to_dict("list") == cells
    rows = [{"audio_filepath": "noisy/000000.flac", "a": "12", "b": b} for b in (1, 2.5)]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    table = score("a.jsonl", reference="clean")
    assert (table["a"][0], table["b"].dtype) == ("12", float)


def test_the_output_may_not_replace_the_audio(expected_scores):
    stored_forms.write_parquet_shards(Path())
    original_content = (shard := Path("parquet/train-00000.parquet")).read_bytes()
    with pytest.raises(FileExistsError, match="holds the audio"):
        score(shard, columns=PAIR, output=shard, overwrite=True)
    assert shard.read_bytes() == original_content


def test_directory_with_both_audio_and_shards_is_rejected(sharded_corpus, expected_scores):
    _, shards = sharded_corpus
    shutil.copy("noisy/000000.flac", directory := shards[0].parent)
    with pytest.raises(ValueError, match=f"000000.flac, and shards, such as {shards[0]}"):
        score(directory, columns=PAIR)
    with zipfile.ZipFile("noisy/notes.zip", "w") as archive:
        archive.writestr("notes.txt", "no audio")
    assert_close(score("noisy", reference="clean")["stoi"], expected_scores)


def test_tar_with_a_zeroed_tail_is_reported_as_corrupt(expected_scores):
    with tarfile.open("a.tar", "w") as archive:
        for index in range(4):
            x, _ = soundfile.read(f"noisy/{index:06}.flac")
            soundfile.write("a.wav", x, 16000)
            archive.add("a.wav", f"{index:06}.wav")
    intact_content = Path("a.tar").read_bytes()
    Path("a.tar").write_bytes(intact_content[:50000].ljust(len(intact_content), b"\0"))
    table = score("a.tar", reference="clean")
    assert_close(table["stoi"], [expected_scores[0], np.nan, np.nan], equal_nan=True)
    assert table["error"][1:].str.contains("ends in zeros").all()


def test_ambiguous_ids_are_not_paired(expected_scores):
    for name, index in [("n-000", 0), ("n-001", 1), ("c-000", 0)]:
        with webdataset.TarWriter(f"{name}.tar") as shard:
            shard.write({"__key__": "0", "flac": read_flac(index)})
    errors = score("n-{000..001}.tar", reference="c-{000..001}.tar")["error"]
    assert errors.str.contains("c-001.tar is damaged or missing").all()

    for directory, side, indices in [
        ("a", "noisy", [0, 2]),
        ("b", "clean", [0, 1, 2]),
        ("c", "clean", [0, 2]),
    ]:
        Path(directory).mkdir()
        pd.DataFrame({"audio": [read_flac(n, side) for n in indices]}).to_parquet(
            f"{directory}/x.parquet"
        )
    assert score("a", reference="b")["error"].str.contains("have 2 and 3").all()
    table = score("a", reference="c")
    assert_close(table["stoi"], expected_scores[[0, 2]])
    assert "their order" in table.attrs["inputs"][0]["paired_by"]


def test_manifest_of_references_may_specify_windows(expected_scores):
    segments = stored_forms.join_recordings(Path(), "clean")
    rows = [(name, path, start, start + size) for name, path, start, size in segments]
    table = pd.DataFrame(rows, columns=["utterance", "file", "window_start", "window_end"])
    table.to_csv("by_id.csv", index=False)
    assert_close(score("noisy", reference="by_id.csv")["stoi"], expected_scores)
    table[3:4].drop(columns="utterance").to_csv("by_name.csv", index=False)
    shutil.copy("noisy/000003.flac", "talk0.flac")
    assert_close(score("talk0.flac", reference="by_name.csv")["stoi"], expected_scores[3])
