"""No system gains by failing, whether its input is a directory, manifest, shard or table."""

import itertools
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxstoi import Calibration, Measure, compare, score
from jaxstoi.errors import ErrorCode
from tests.conftest import read_audio
from tests.support.commands import parse_table, run_command
from tests.support.oracles import assert_close, compute_expected_score

SAMPLE_COUNT, UTTERANCE_COUNT = 30000, 6
LAG_SAMPLES = 2400  # more than the missing length that is tolerated


def remove_end(samples, count):
    return samples[:-count], np.pad(samples[:-count], (0, count))


# Each returns the file's content, and the effective signal: the output on the reference's time
# axis, with zeros for the missing part.
DEFECTS = {
    "none": lambda y, n: (y, y),
    "padded": lambda y, n: (np.pad(y, (LAG_SAMPLES, n)), y),
    "cut": remove_end,
    "cut at the start": lambda y, n: (y[n:], np.pad(y[n:], (n, 0))),
    "cut and padded": lambda y, n: (np.pad(y[n:], (0, n)), np.pad(y[n:], (n, 0))),
    "late": lambda y, n: (np.pad(y[:-n], (n, 0)), remove_end(y, n)[1]),
    "mostly cut": lambda y, n: (y[: 2 * n], 0 * y),
    "silent": lambda y, n: (0 * y, 0 * y),
    "missing": lambda y, n: (None, 0 * y),
    "broken": lambda y, n: (b"RIFF and then nothing", 0 * y),
}


@pytest.fixture
def signals(write_audio, pairs):
    """Write clean/ and complete/, and return each utterance's reference and complete output."""
    result = []
    for index in range(UTTERANCE_COUNT):
        x, y = (side[index % 3][8000 + 5000 * (index // 3) :][:SAMPLE_COUNT] for side in pairs)
        result.append(
            (
                write_audio(f"clean/u{index}.wav", x),
                write_audio(f"complete/u{index}.wav", (x + y) / 2),
            )
        )
    return result


def write_system(name, signals, rng, write_audio):
    """Write outputs with random defects in `name`. Return pystoi's scores of effective signals."""
    scores = []
    for index, (reference, output) in enumerate(signals):
        defect = DEFECTS[rng.choice(list(DEFECTS)) if index else "none"]
        content, effective_signal = defect(
            output, int(rng.integers(LAG_SAMPLES, 0.19 * SAMPLE_COUNT))
        )
        if isinstance(content, bytes):
            Path(f"{name}/u{index}.wav").write_bytes(content)
        elif content is not None:
            write_audio(f"{name}/u{index}.wav", content)
        scores.append(
            compute_expected_score("stoi", reference, effective_signal)
            if effective_signal.any()
            else 0
        )
    return np.array(scores)


def iterate_storage_forms(names, metrics):
    """Yield the arguments of `compare` for the directories `names`, in each stored form."""
    for name in names:
        files = sorted(Path(name).iterdir())
        rows = {"degraded": files, "reference": [f"clean/{file.name}" for file in files]}
        pd.DataFrame(rows).to_csv(f"{name}_manifest.csv", index=False)
        with tarfile.open(f"{name}.tar", "w") as shard:
            for file in files:
                shard.add(file, file.name)
        score(name, reference="clean", metrics=metrics, output=f"{name}_table.csv")
        score(f"{name}.tar", reference="clean", metrics=metrics, output=f"{name}_shard.jsonl")
    suffixes = ["_manifest.csv", ".tar", "_table.csv", "_shard.jsonl"]
    for suffix in suffixes:
        yield {name: name + suffix for name in names}
    yield {name: name + suffix for name, suffix in zip(names, ["", *suffixes[1:]], strict=False)}


@pytest.mark.parametrize("seed", range(6))
def test_random_defects_score_equally_in_every_form_and_never_increase_a_mean(
    signals, write_audio, seed
):
    rng, names, metrics = np.random.default_rng(seed), ["complete", "a", "b"], "stoi,ni_stoi"
    complete = np.array([compute_expected_score("stoi", *pair) for pair in signals])
    expected_scores = [
        complete,
        *(write_system(name, signals, rng, write_audio) for name in names[1:]),
    ]
    is_valid = np.arange(UTTERANCE_COUNT) != (invalid_index := rng.integers(1, UTTERANCE_COUNT))
    Path(f"clean/u{invalid_index}.wav").write_bytes(b"not audio")

    summary = compare(names, reference="clean", metrics=metrics, output="out").summary
    stoi = summary[summary["metric"] == "stoi"]
    assert stoi["n"].tolist() == [UTTERANCE_COUNT - 1] * 3
    assert_close(stoi["mean"], [scores[is_valid].mean() for scores in expected_scores])
    assert (stoi["gain"].dropna() <= 1e-6).all()
    for systems in iterate_storage_forms(names, metrics):
        actual = compare(systems, reference="clean", metrics=metrics).summary
        pd.testing.assert_frame_equal(actual, summary, atol=1e-5)
    for name in ("clean", *names):
        shutil.rmtree(name)
    for tables in ("out/scores.csv", {name: f"{name}_table.csv" for name in names}):
        pd.testing.assert_frame_equal(compare(tables).summary, summary, atol=1e-5)


@pytest.mark.parametrize("defect", ["cut", "cut at the start", "cut and padded", "late"])
def test_score_shows_a_missing_part_and_its_summary_agrees_with_compare(
    signals, write_audio, defect
):
    expected_scores = []
    for index, (reference, output) in enumerate(signals):
        content, effective_signal = DEFECTS[defect](output, 5400)
        write_audio(f"ours/u{index}.wav", content)
        expected_scores.append(compute_expected_score("stoi", reference, effective_signal))
    result = run_command("score", "ours", "-r", "clean", "-m", "stoi,si_sdr,ni_stoi")
    assert_close(parse_table(result)["coverage"], 0.82)
    assert_close(parse_table(result)["stoi_padded"], expected_scores)
    summary = compare(
        ["complete", "ours"], reference="clean", metrics="stoi,si_sdr,ni_stoi"
    ).summary
    assert_close(read_printed_means(result), summary["mean"][3:], 1e-4)
    assert (summary["gain"][3:] < 0).all()
    assert_close(summary["mean"][5], 0.82 * parse_table(result)["ni_stoi"].mean())


def test_a_tenth_of_a_second_may_be_missing(signals, write_audio):
    reference, output = signals[0]
    write_audio("complete/u0.wav", output[:-1599])
    table = score("complete/u0.wav", reference="clean", metrics="stoi")
    assert_close(table["coverage"], 1 - 1599 / SAMPLE_COUNT)
    assert "stoi_padded" not in table
    result = compare({"a": table, "b": "complete"}, reference="clean")
    overlap = compute_expected_score("stoi", reference[:-1599], output[:-1599])
    assert_close(result.scores["stoi"][[0, UTTERANCE_COUNT]], overlap)


def test_windows_of_a_shifted_output_cover_all_of_the_reference(pairs, write_audio):
    x, y = (
        write_audio(f"{name}.wav", side.ravel()[8000:104000])
        for name, side in zip("xy", pairs, strict=True)
    )
    write_audio("early.wav", np.pad(y[8000:], (0, 8000)))
    table = score("early.wav", reference="x.wav", metrics="stoi", window=3)
    assert_close(table["coverage"], [3 / 3.5, 1])
    assert_close(
        table["stoi_padded"][0],
        compute_expected_score("stoi", x[:56000], np.pad(y[8000:56000], (8000, 0))),
    )


@pytest.mark.parametrize(("end", "is_error"), [(2.3, False), (2.4, True)])
def test_a_window_may_end_half_a_second_after_its_audio(signals, end, is_error):
    Path("wav.scp").write_text("talk complete/u0.wav")
    Path("segments").write_text(f"u talk 0.5 {end}")
    rows = pd.DataFrame({"degraded": ["complete/u0.wav"], "window_start": 0.5, "window_end": end})
    for source in ("wav.scp", rows, f"complete/u0.wav::0.5-{end}"):
        table = score(source, metrics="ni_stoi")
        assert table["error_code"][0] == ("output:past_end" if is_error else None)
        assert table["ni_stoi"].isna()[0] == is_error


def test_a_window_past_a_cut_output_counts_against_it(pairs, write_audio):
    x, y = write_audio("x.wav", pairs[0].ravel()), write_audio("complete.wav", pairs[1].ravel())
    write_audio("cut.wav", y[:130000])
    windows = {"reference": "x.wav", "window_start": [0, 3, 6], "window_end": [3, 6, 9]}
    systems = {n: pd.DataFrame({"degraded": f"{n}.wav"} | windows) for n in ("complete", "cut")}
    summary = compare(systems, metrics="stoi").summary
    assert summary["missing"].tolist() == [0, 1]
    assert_close(summary["gain"][1], -compute_expected_score("stoi", x[96000:], y[96000:]) / 3)


def test_a_failure_that_all_outputs_cause_counts_against_all(signals, write_audio):
    write_audio("clean/u0.wav", np.tile(signals[0][0][:, None], 2))
    result = compare({"a": "complete", "b": "complete"}, reference="clean", metrics="stoi")
    assert result.summary[["n", "missing"]].to_numpy().tolist() == [[6, 1], [6, 1]]
    assert result.scores["error_code"][0] == "output:channel_required"


def test_error_code_decides_exclusion_and_the_message_does_not(signals):
    table = score("complete", reference="clean", metrics="stoi")
    table.loc[:1, "stoi"] = np.nan
    table.loc[0, ["error_code", "error"]] = "output:corrupt", "the reference is to blame"
    table.loc[1, ["error_code", "error"]] = "reference:corrupt", "the degraded file is to blame"
    summary = compare({"a": table, "b": table}).summary
    assert summary[["n", "missing"]].to_numpy().tolist() == [[5, 1], [5, 1]]


def test_length_limit_excludes_an_utterance_from_that_metric_only(signals, write_audio):
    """Truncating the output to satisfy the limit gains nothing, and neither does silence."""
    peak = Measure.from_function("peak", lambda x, y, rate: y.max(), floor=-1, longest=1.9)
    reference, output = (np.pad(signal, (0, 1000), "wrap") for signal in signals[0])
    write_audio("clean/u0.wav", reference)
    write_audio("complete/u0.wav", output)
    for name, samples in {
        "cut": output[:-1000],
        "very_cut": output[:-5000],
        "silent": 0 * output,
    }.items():
        shutil.copytree("complete", name)
        write_audio(f"{name}/u0.wav", samples)
    names = ["complete", "cut", "very_cut", "silent"]
    result = compare(names, reference="clean", metrics=["stoi", peak], output="out")
    assert result.summary["n"].tolist() == [6, 5] * 4
    assert result.summary["missing"].tolist() == [0] * 6 + [1, 0]
    assert_close(result.summary["mean"][1::2], np.mean([y.max() for _, y in signals[1:]]))
    assert result.scores["error_code"][18] == "stoi=output:silent;peak=limit:too_long"
    assert "left out 1 utterance of peak" in Path("out/table.md").read_text()


def test_invalid_reference_is_detected_without_any_output(signals, write_audio):
    write_audio("clean/silent.wav", np.zeros(SAMPLE_COUNT))
    shutil.copy("clean/u0.wav", "clean/good.wav")
    table = score("complete", reference="clean", metrics="stoi")
    for system in ("complete", table):
        summary = compare({"a": system, "b": system}, reference="clean", metrics="stoi").summary
        assert summary[["n", "missing"]].to_numpy().tolist() == [[7, 1], [7, 1]]


@pytest.mark.parametrize("form", ["manifest", "shard", "result table"])
def test_metadata_named_like_a_metric_is_not_used_as_a_score(signals, form):
    paths = {side: sorted(map(str, Path(side).iterdir())) for side in ("clean", "complete")}
    metadata = {"stoi": 0.5, "coverage": 0.1}
    source = pd.DataFrame({"degraded": paths["complete"], "reference": paths["clean"]} | metadata)
    if form == "shard":
        audio = source[["degraded", "reference"]].map(lambda path: Path(path).read_bytes())
        audio.assign(**metadata).to_parquet(source := "pairs.parquet")
    elif form == "result table":
        source = score(source, metrics="ni_stoi")
    result = compare({"a": source, "b": source}, metrics="stoi")
    assert_close(
        result.summary["mean"], np.mean([compute_expected_score("stoi", *pair) for pair in signals])
    )
    assert_close(result.scores[["manifest_stoi", "manifest_coverage"]], [[0.5, 0.1]] * 12)


def test_subset_of_references_excludes_other_talkers(signals):
    for index, name in enumerate(f"spk{n // 2}/{n % 2}.wav" for n in range(UTTERANCE_COUNT)):
        Path("ours", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(f"complete/u{index}.wav", f"ours/{name}")
    Path("subset/spk0").mkdir(parents=True)
    for index in range(2):
        shutil.copy(f"clean/u{index}.wav", f"subset/spk0/{index}.wav")
    manifest = pd.DataFrame({"degraded": sorted(Path("ours").rglob("*.wav"))})
    summary = compare({"a": "ours", "b": manifest}, reference="subset", metrics="stoi").summary
    assert summary[["n", "missing"]].to_numpy().tolist() == [[2, 0], [2, 0]]
    assert_close(
        summary["mean"], np.mean([compute_expected_score("stoi", *pair) for pair in signals[:2]])
    )


def test_exported_tables_note_missing_scores_shifts_and_pesq_modes(signals, write_audio):
    pytest.importorskip("pesq")
    shutil.copytree("complete", "ours")
    Path("ours/u0.wav").unlink()
    write_audio("ours/u1.wav", np.pad(signals[1][1], (800, 0)))
    for name in ("clean", "complete", "ours"):
        write_audio(f"{name}/u2.wav", read_audio(f"{name}/u2.wav")[::2], 8000)
    result = compare(["complete", "ours"], reference="clean", metrics="pesq", output="out")
    for text in (Path("out/table.tex").read_text(), compare("out/scores.csv").to_markdown()):
        assert "For ours, silence stands in for scores of 1 utterance" in text
        assert "1 output had to be shifted, typically by 50 ms" in text
        assert "wide-band for 9 outputs and narrow-band for 2 outputs" in text
    assert result.scores["pesq_mode"][2] == "narrow-band"


def test_errors_name_python_parameters_or_command_line_flags(write_audio, pairs):
    write_audio("array.wav", pairs[1].T)
    assert score("array.wav")["error"][0].endswith("select a channel with `channel`")
    assert parse_table(run_command("score", "array.wav"))["error"][0].endswith("with --channel")
    with pytest.raises(ValueError, match="add `reference`"):
        score("array.wav", metrics="stoi")
    assert "add --reference" in run_command("score", "array.wav", "-m", "stoi").stderr


def test_every_error_code_is_documented():
    text = (Path(__file__).parents[2] / "docs" / "corpora.md").read_text(encoding="utf-8")
    assert [code for code in ErrorCode if f"`{code}`" not in text] == []


@pytest.fixture
def long_pair(write_audio, pairs):
    """Write clean/u.wav and complete/u.wav, which last 8.95 s."""
    paths = "clean/u.wav", "complete/u.wav"
    return [
        write_audio(path, side.ravel()[:143200]) for path, side in zip(paths, pairs, strict=True)
    ]


def read_printed_means(result):
    """Return the last value of each metric's row in the summary in `result.stderr`."""
    return re.findall(r"^(?:stoi|si_sdr|ni_stoi) .* (\S+)$", result.stderr, re.MULTILINE)


def test_padding_an_output_adds_no_window(long_pair, write_audio):
    write_audio("padded/u.wav", np.pad(long_pair[1], (0, 1700)))
    tables = {
        n: score(n, reference="clean", metrics="stoi", window=2) for n in ("complete", "padded")
    }
    summary = compare(tables).summary
    assert summary[["n", "missing"]].to_numpy().tolist() == [[4, 0], [4, 0]]
    assert_close(summary["gain"][1], 0)


@pytest.mark.parametrize("sample_count", [118000, 124000, 140000])
def test_the_missing_part_of_a_cut_output_counts_once_in_its_windows(
    long_pair, write_audio, sample_count
):
    x, y = long_pair
    effective_signal = np.pad(
        write_audio("cut/u.wav", y[:sample_count]), (0, y.size - sample_count)
    )
    edges = [*range(0, 120001, 24000), y.size]
    expected_scores = [
        compute_expected_score("stoi", x[start:stop], effective_signal[start:stop])
        if effective_signal[start:stop].any()
        else 0
        for start, stop in itertools.pairwise(edges)
    ]
    result = run_command("score", "cut", "-r", "clean", "-m", "stoi", "--window", "1.5")
    assert_close(read_printed_means(result), np.mean(expected_scores), 1e-4)
    complete = score("complete", reference="clean", metrics="stoi", window=1.5)
    tables = {
        "complete": complete,
        "cut": score("cut", reference="clean", metrics="stoi", window=1.5),
    }
    assert_close(compare(tables).summary["mean"][1], np.mean(expected_scores))
    if y.size - sample_count > 8000:  # as a manifest's row, the last window ends too late
        expected_scores[-1] = 0
    assert_close(compare(tables, metrics="stoi,estoi").summary["mean"][2], np.mean(expected_scores))


def test_the_summary_of_windows_gives_no_mean_for_an_output_that_has_none(long_pair):
    shutil.copy("clean/u.wav", "clean/v.wav")
    result = run_command("score", "complete", "-r", "clean", "-m", "stoi", "--window", "2")
    assert "mean*" not in result.stderr
    assert "have no windows here" in result.stderr


def test_kaldi_segments_of_a_truncated_output_score_equally_as_audio_and_table(
    long_pair, write_audio
):
    x, y = long_pair
    write_audio("cut/u.wav", y[:96000])
    for name in ("clean", "complete", "cut"):
        Path(f"kaldi_{name}").mkdir()
        Path(f"kaldi_{name}/wav.scp").write_text(f"talk {name}/u.wav")
        Path(f"kaldi_{name}/segments").write_text("a talk 0 3\nb talk 3 6\nc talk 6 8.9")
    total = sum(
        compute_expected_score("stoi", x[n : n + 48000], y[n : n + 48000]) for n in (0, 48000)
    )
    table = score("kaldi_cut", reference="kaldi_clean", metrics="stoi")
    for system in ("kaldi_cut", table):
        systems = {"complete": "kaldi_complete", "cut": system}
        summary = compare(systems, reference="kaldi_clean", metrics="stoi").summary
        assert summary["missing"].tolist() == [0, 1]
        assert_close(summary["mean"][1], total / 3)


def test_references_give_the_coverage_although_no_metric_uses_them(signals, write_audio):
    halves = [
        write_audio(f"ours/u{n}.wav", y[: SAMPLE_COUNT // 2]) for n, (_, y) in enumerate(signals)
    ]
    write_audio("ours/u0.wav", halves[0][:800])
    mean = sum(compute_expected_score("ni_stoi", y, y) for y in halves[1:]) / 2 / UTTERANCE_COUNT
    summary = compare(["complete", "ours"], reference="clean", metrics="ni_stoi").summary
    assert_close(summary["mean"][1], mean)
    result = run_command("score", "ours", "-r", "clean", "-m", "ni_stoi")
    assert_close(read_printed_means(result), mean, 1e-4)
    assert parse_table(result)["error_code"][0] == "output:too_short"


def test_an_output_that_alone_exceeds_a_limit_counts_against_its_system(signals, write_audio):
    constant_measure = Measure.from_function(
        "one", lambda x, y, rate: 1.0, needs_reference=False, longest=2
    )
    shutil.copytree("complete", "ours")
    write_audio("ours/u0.wav", np.tile(signals[0][1], 2))
    summary = compare(["complete", "ours"], reference="clean", metrics=[constant_measure]).summary
    assert_close(summary["mean"], [1, 5 / 6])


def test_reference_that_pesq_cannot_use_is_excluded(signals, write_audio):
    pytest.importorskip("pesq")
    for name, samples in zip(("clean", "complete"), signals[0], strict=True):
        write_audio(f"{name}/u0.wav", samples[:3000])
    result = compare({"a": "complete", "b": "complete"}, reference="clean", metrics="pesq")
    assert result.summary[["n", "missing"]].to_numpy().tolist() == [[5, 0], [5, 0]]
    assert result.scores["error_code"][0] == "limit:too_short"


def test_one_table_keeps_the_columns_that_are_empty_for_a_system(signals, write_audio):
    for index, (_, output) in enumerate(signals):
        write_audio(f"cut/u{index}.wav", output[:-5000])
        write_audio(f"silent/u{index}.wav", 0 * output)
    result = compare(["complete", "cut", "silent"], reference="clean", metrics="stoi,ni_stoi")
    pd.testing.assert_frame_equal(compare(result.scores).summary, result.summary, atol=1e-6)


def test_a_comparison_of_shards_resumes_after_an_output_was_added(signals):
    def write_shard(name, count):
        with tarfile.open(name, "w") as shard:
            for index in range(count):
                shard.add(f"complete/u{index}.wav", f"u{index}.wav")

    arguments = {"reference": "clean", "metrics": "stoi", "output": "out"}
    write_shard("a.tar", 6)
    write_shard("b.tar", 5)
    assert compare(["a.tar", "b.tar"], **arguments).summary["missing"].tolist() == [0, 1]
    write_shard("b.tar", 6)
    assert compare(["a.tar", "b.tar"], resume=True, **arguments).summary["missing"].tolist() == [
        0,
        0,
    ]


def test_scoring_a_table_again_keeps_the_codes_of_its_other_metrics(signals):
    Path("clean/u0.wav").write_bytes(b"not audio")
    table = score(score("complete", reference="clean", metrics="stoi"), metrics="ni_stoi")
    summary = compare({"a": table, "b": table}, metrics="stoi,ni_stoi").summary
    assert summary[["n", "missing"]].to_numpy().tolist() == [[5, 0], [6, 0]] * 2


def test_the_summary_counts_ambiguous_and_unreadable_outputs(signals):
    scores = [compute_expected_score("stoi", *pair) for pair in signals]
    for name in ("x", "y"):
        Path("clean", name).mkdir()
        shutil.copy("clean/u0.wav", f"clean/{name}")
    Path("clean/u0.wav").unlink()
    result = run_command("score", "complete", "-r", "clean", "-m", "stoi")
    assert_close(read_printed_means(result), sum(scores[1:]) / 7, 1e-4)
    Path("complete/u0.wav").write_bytes(b"not audio")
    total = sum(compute_expected_score("ni_stoi", y, y) for _, y in signals[1:])
    assert_close(
        read_printed_means(run_command("score", "complete", "-m", "ni_stoi")), total / 6, 1e-4
    )


def test_metadata_is_not_read_as_a_lag_or_an_order_of_sources(signals):
    paths = {side: sorted(map(str, Path(side).iterdir())) for side in ("clean", "complete")}
    metadata = {"lag_ms": "5", "source": "x", "order": "y", "coverage": ["a", "b"] * 3}
    rows = pd.DataFrame({"degraded": paths["complete"], "reference": paths["clean"]} | metadata)
    result = compare({"a": rows, "b": rows}, metrics="stoi", by="coverage")
    assert result.notes == []
    assert result.summary["coverage"].unique().tolist() == ["all", "a", "b"]


def test_calibration_in_a_comparison_maps_the_penalized_score(signals, write_audio):
    for index, (_, output) in enumerate(signals):
        write_audio(f"cut/u{index}.wav", output[:-5000])
    calibration = Calibration(-10.0, 5.0, "stoi")
    scores = compare(
        ["complete", "cut"], reference="clean", metrics="stoi", model=calibration
    ).scores
    assert_close(scores["stoi_calibrated"], 1 / (1 + np.exp(-10 * scores["stoi"] + 5)))
