"""Custom measures, and the measures of other packages."""

import importlib.util
import os
import threading

import numpy as np
import pytest
from scipy import signal

from jaxstoi import Measure, compare, score
from jaxstoi.metrics import packages, pesq_utterances
from tests.conftest import read_audio
from tests.support.oracles import assert_close, compute_expected_score


def compute_snr(reference, degraded, sample_rate):
    return 10 * np.log10(np.sum(reference**2) / np.sum((degraded - reference) ** 2))


def test_closure_runs_in_a_subprocess_along_with_builtin_metrics(pairs):
    parent_pid = os.getpid()
    subprocess_measure = Measure.from_function(
        "Elsewhere", lambda x, y, rate: rate if os.getpid() != parent_pid else 0
    )
    metrics = [
        Measure.from_function("snr", lambda *a: np.array([compute_snr(*a)])),
        "stoi",
        subprocess_measure,
    ]
    table = score(pairs[1], reference=pairs[0], sample_rate=16000, metrics=metrics)
    assert list(table)[1:4] == ["snr", "stoi", "Elsewhere"]
    assert_close(
        table["snr"], [compute_snr(x, y, 16000) for x, y in zip(*pairs, strict=True)], 1e-12
    )
    assert table["Elsewhere"].tolist() == [16000] * 3


def test_second_call_sees_updated_closure_variables(pair):
    settings = {}
    custom_measure = Measure.from_function(
        "gain", lambda *_: settings["gain"], needs_reference=False
    )
    for gain in (1, 2):
        settings["gain"] = gain
        assert score(pair[1], sample_rate=16000, metrics=custom_measure)["gain"].tolist() == [gain]


def test_exception_or_crash_fails_only_one_cell(pair):
    def get_size_or_fail(reference, degraded, sample_rate):
        if len(degraded) == 20001:
            raise KeyError("odd")
        if len(degraded) == 20003:
            os.abort()
        return {20004: np.nan, 20005: "text"}.get(len(degraded), len(degraded))

    x, y = ([side[:size] for size in range(20000, 20008)] for side in pair)
    x[6] = 0 * x[6]
    metrics = ["stoi", Measure.from_function("size", get_size_or_fail)]
    table = score(y, reference=x, sample_rate=16000, metrics=metrics)
    assert table["size"].dropna().tolist() == [20000, 20002, 20007]
    assert_close(
        table["stoi"][:6],
        [compute_expected_score("stoi", *signals) for signals in zip(x[:6], y, strict=False)],
    )
    causes = [
        "size failed (KeyError: odd)",
        "size crashed",
        "nan",
        "'text'",
        "reference signal is silent",
    ]
    assert all(cause in error for cause, error in zip(causes, table["error"].dropna(), strict=True))


def test_function_gets_aligned_signals_at_the_reference_rate(pair, write_audio):
    x = write_audio("x.wav", pair[0])
    write_audio("late.wav", np.pad(x, (500, 0)))
    upsampled = write_audio("fast.wav", signal.resample_poly(x, 3, 1), 48000)
    custom_measure = Measure.from_function(
        "match", lambda x, y, rate: rate * np.corrcoef(x, y)[0, 1]
    )
    expected = 16000 * np.corrcoef(x, [x, signal.resample_poly(upsampled, 1, 3)])[0, 1:]
    assert_close(
        score(["late.wav", "fast.wav"], reference="x.wav", metrics=custom_measure)["match"],
        expected,
    )


def test_custom_measure_in_compare_with_a_floor_and_a_journal(pairs, write_audio):
    for index, (x, y) in enumerate(zip(*pairs, strict=True)):
        write_audio(f"x/{index}.wav", x)
        write_audio(f"a/{index}.wav", y)
        write_audio(f"b/{index}.wav", y if index > 0 else 0 * y)
    peak = Measure.from_function(
        "peak", lambda _, y, rate: y.max(), needs_reference=False, floor=-3
    )
    peaks = [read_audio(f"a/{index}.wav").max() for index in range(3)]
    summary = compare(["a", "b"], reference="x", metrics=[peak], output="out").summary
    assert_close(summary["mean"], [np.mean(peaks), np.mean([-3, *peaks[1:]])])
    edited = Measure.from_function("peak", lambda _, y, rate: y.min(), needs_reference=False)
    with pytest.raises(ValueError, match="the code of peak"):
        compare(["a", "b"], reference="x", metrics=[edited], output="out", resume=True)


def test_invalid_custom_measures_raise(pair):
    lock = threading.Lock()
    for metrics, error, cause in [
        ([compute_snr], TypeError, "from_function"),
        (["stoi", Measure.from_function("stoi", compute_snr)], ValueError, "is taken"),
        (Measure.from_function("seconds", compute_snr), ValueError, "is taken"),
        (Measure.from_function("held", lambda *_: lock), TypeError, "cannot be sent"),
    ]:
        with pytest.raises(error, match=cause):
            score(pair[1], reference=pair[0], sample_rate=16000, metrics=metrics)


def test_pesq_at_three_rates_on_silence_and_past_its_limit(pair, write_audio):
    pesq = pytest.importorskip("pesq").pesq
    files = {
        rate: [
            write_audio(f"{name}/{rate:05}.wav", signal.resample_poly(s, rate, 16000), rate)
            for name, s in zip("xy", pair, strict=True)
        ]
        for rate in (8000, 16000, 48000)
    }
    write_audio("x/long.wav", np.tile(pair[0], 80))
    write_audio("y/long.wav", np.tile(pair[1], 80))
    write_audio("x/silent.wav", pair[0])
    write_audio("y/silent.wav", 0 * pair[1])
    table = score("y", reference="x", metrics="pesq")
    assert_close(table["pesq"][:2], [pesq(8000, *files[8000], "nb"), pesq(16000, *files[16000])])
    assert_close(table["pesq"][2], table["pesq"][1], 0.02)
    assert "up to 120 s" in table["error"][3]
    assert "silent" in table["error"][4]


@pytest.mark.parametrize(("sample_rate", "mode"), [(8000, "nb"), (16000, "wb")])
def test_pesq_rejects_more_than_50_utterances(sample_rate, mode):
    pesq = pytest.importorskip("pesq").pesq
    rng = np.random.default_rng(0)
    burst = np.pad(rng.normal(0, 0.1, sample_rate // 4), sample_rate // 8)
    references = [np.tile(burst, count) for count in (50, 51, 58)]
    references.append(np.append(references[0], burst[: sample_rate // 5]))  # a short 51st burst
    outputs = [x + rng.normal(0, 0.003, x.size) for x in references]
    table = score(
        outputs, reference=references, sample_rate=sample_rate, metrics="pesq", align="never"
    )
    assert_close(table["pesq"][0], pesq(sample_rate, references[0], outputs[0], mode), 1e-4)
    assert table["error_code"][1:].tolist() == ["limit:too_long"] * 3
    assert "up to 50 utterances, and the reference has 58" in table["error"][2]


def test_pesq_without_exported_functions_is_limited_to_18_seconds(pair, monkeypatch):
    pytest.importorskip("pesq")
    monkeypatch.setattr(pesq_utterances, "load_library", lambda: None)
    with pytest.raises(ValueError, match="50 utterances, and so 18 s"):
        packages._compute_pesq(*(np.tile(s, 7) for s in pair), 16000)


def test_dnsmos(pair):
    if not importlib.util.find_spec("speechmos"):
        pytest.skip("needs the extra dnsmos")
    from speechmos import dnsmos

    table = score(pair[1][:40000], sample_rate=16000, metrics="dnsmos")
    assert_close(table["dnsmos"], dnsmos.run(pair[1][:40000], 16000)["ovrl_mos"])


def test_a_missing_package_is_named(pair, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: name != "pesq" and find_spec(name)
    )
    with pytest.raises(ModuleNotFoundError, match="extra `pesq`"):
        score(pair[1], reference=pair[0], sample_rate=16000, metrics="pesq")
