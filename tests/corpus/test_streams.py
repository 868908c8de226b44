"""DataFrames, generators and streaming data sets as the input of `score`."""

import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxstoi
from benchmarks import material, stored_forms
from benchmarks.stored_forms import PAIR
from jaxstoi.corpus import iterables, runs
from jaxstoi.engine.audio import Audio
from tests.support.oracles import assert_close, compute_expected_score


def score(*arguments, **options):
    return jaxstoi.score(*arguments, **{"metrics": "stoi"} | options)


@pytest.fixture
def expected_scores(pairs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    material.write_pairs(Path(), zip(*pairs, strict=True))
    return np.array([compute_expected_score("stoi", x, y) for x, y in zip(*pairs, strict=True)])


def test_dataframe_is_a_manifest_and_is_not_modified(expected_scores):
    paths = sorted(Path("noisy").iterdir())
    frame = pd.DataFrame({"file": paths, "snr": [-5.0, 0, 5], "code": ["7", "8", "9"]}, [9, 9, 2])
    original_frame = frame.copy()
    table = score(frame, reference="clean")
    assert_close(table["stoi"], expected_scores)
    assert table[["snr", "code"]].to_dict("list") == frame[["snr", "code"]].to_dict("list")
    pd.testing.assert_frame_equal(frame, original_frame)
    assert_close(score(table[table["snr"] > -5])["stoi"], expected_scores[1:])
    assert_close(
        score(({"path": path} for path in paths), reference="clean")["stoi"], expected_scores
    )


def test_iterables_of_datasets_and_webdataset(expected_scores):
    datasets, webdataset = map(pytest.importorskip, ["datasets", "webdataset"])
    stored_forms.write_parquet_shards(Path())
    stored_forms.write_tar_shards(Path())
    shard = "parquet/train-00000.parquet"
    features = datasets.Dataset.from_parquet(shard, cache_dir="cache")
    with Path("tar/pairs-0000.tar").open("rb") as file:
        members = webdataset.tariterators.tar_file_expander([{"url": "a", "stream": file}])
        samples = list(webdataset.tariterators.group_by_keys(members))
    for items, columns in [
        (features, PAIR),
        (features.to_iterable_dataset(), PAIR),
        (pd.read_parquet(shard), PAIR),
        (iter(samples), {role: f"{name}.flac" for role, name in PAIR.items()}),
    ]:
        table = score(items, columns=columns)
        assert_close(table["stoi"], expected_scores)
        assert table["number"].tolist() == table["degraded"].tolist() == [0, 1, 2]
        assert len(table.to_csv()) < 1000


def test_references_as_separate_dictionaries_and_no_audio_in_the_table(pairs, expected_scores):
    extra_fields = {"sources": [{"bytes": b"x"}], "parts": [pairs[0][0]], "words": [{"start": 0.5}]}
    items = ({"audio": y, **extra_fields} for y in pairs[1])
    table = score(items, reference=({"clean": x, "n": 1} for x in pairs[0]), sample_rate=16000)
    assert_close(table["stoi"], expected_scores)
    assert table.iloc[0, list(table).index("error") + 1 :].to_dict() == {
        "words": extra_fields["words"]
    }


def test_valid_and_invalid_item_types(pairs, expected_scores):
    x, y = pairs
    cells = [
        {"array": y[0], "sampling_rate": 16000},
        {"array": np.stack([0 * y[1], y[1]]), "sampling_rate": 16000},
        (16000, y[2]),
        {"bytes": None, "path": "noisy/000000.flac"},
        None,
        y[0],
        {"array": y[0], "sampling_rate": 16},
    ]
    references = ({"array": x[n % 3], "sampling_rate": 16000} for n in range(7))
    table = score(({"audio": cell, "n": n} for n, cell in enumerate(cells)), reference=references)
    assert_close(
        table["stoi"],
        [*expected_scores, expected_scores[0], np.nan, np.nan, np.nan],
        equal_nan=True,
    )
    causes = ["is missing", "need a sample_rate", "not kHz"]
    assert all(cause in error for cause, error in zip(causes, table["error"][4:], strict=True))


def test_generator_is_consumed_lazily(pair, monkeypatch):
    monkeypatch.setattr(iterables, "_MAX_BLOCK_ITEMS", 4)
    x, y = (signal[8000:24000] for signal in pair)
    gains, live_arrays, max_live_count = np.linspace(0, 2, 200), weakref.WeakValueDictionary(), [0]
    from_untrusted = Audio.from_untrusted

    def track_array(samples, rate):
        live_arrays[id(samples)] = samples
        max_live_count[0] = max(max_live_count[0], len(live_arrays))
        return from_untrusted(samples, rate)

    def refill_buffer(buffer):
        for gain in gains:
            buffer[:] = x + gain * (y - x)
            yield buffer

    monkeypatch.setattr(Audio, "from_untrusted", track_array)
    table = score(refill_buffer(np.empty_like(x)), reference=x, sample_rate=16000)
    assert_close(
        table["stoi"][::20],
        [compute_expected_score("stoi", x, x + g * (y - x)) for g in gains[::20]],
    )
    assert max_live_count[0] < 40


def test_a_stream_resumes_and_scores_only_what_is_new_or_changed(
    pairs, expected_scores, monkeypatch
):
    monkeypatch.setattr(iterables, "_MAX_BLOCK_ITEMS", 1)
    scored_recordings, run_pipeline = [], runs.run_pipeline
    monkeypatch.setattr(
        runs, "run_pipeline", lambda *a: scored_recordings.extend(a[1]) or run_pipeline(*a)
    )

    def generate_items(order, should_fail=False):
        for n in order:
            yield {"degraded": pairs[1][n], "reference": pairs[0][n], "sample_rate": 16000}
        if should_fail:
            raise ConnectionError

    with pytest.raises(ConnectionError):
        score(generate_items([0, 1, 2] * 4, should_fail=True), output="a.csv")
    # The blocks that are being scored when the stream fails may be cancelled.
    saved_count = sum(line[0] == "[" for line in Path("a.csv.journal").read_text().splitlines())
    assert 6 < saved_count <= 12
    scored_recordings.clear()
    order = [2, 1, 2] + [0, 1, 2] * 4
    assert_close(
        score(generate_items(order), output="a.csv", resume=True)["stoi"], expected_scores[order]
    )
    assert len(scored_recordings) == len(order) - saved_count + 1


@pytest.mark.parametrize(
    ("build_arguments", "cause"),
    [
        (lambda y: {"degraded": iter([])}, "nothing to score"),
        (lambda y: {"degraded": iter(y)}, "need a sample_rate"),
        (lambda y: {"degraded": {"train": y}}, "one split of a data set"),
        (lambda y: {"degraded": [{"a": y[0], "b": y[1]}]}, "several columns of audio: a, b"),
        (
            lambda y: {"degraded": iter(y), "reference": y[:2], "sample_rate": 16000},
            "more degraded",
        ),
        (lambda y: {"degraded": iter(y[:2]), "reference": y, "sample_rate": 16000}, "more refer"),
        (lambda y: {"degraded": iter(y), "reference": "clean"}, "beside an iterable"),
    ],
)
def test_invalid_arguments_raise(pairs, build_arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        score(**build_arguments(pairs[1]))
