"""MBSTOI, HASPI and HASQI against pyclarity, and with listeners' audiograms in files."""

import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal
from typer.testing import CliRunner

import jaxstoi
from benchmarks import clarity
from benchmarks.clarity import Pair
from jaxstoi import Audiogram, haspi, hasqi, mbstoi
from jaxstoi.cli import app
from jaxstoi.dsp import correlation, fourier, recursions
from jaxstoi.dsp.platforms import for_cpu
from jaxstoi.metrics.auditory import gammatone
from tests.conftest import record_compilations
from tests.support.oracles import assert_close

RATE, SIZE = 16000, 23000
SLOPING, FLAT = [20, 25, 35, 45, 55, 60], [50] * 6


@pytest.fixture(scope="module")
def score_with_pyclarity():
    pytest.importorskip("clarity", reason="needs pyclarity, which docs/contributing.md installs")
    return clarity.compute_score


@pytest.fixture(scope="module")
def binaural_pair(pair):
    """A talker on the left and a noise on the right."""
    x, y = (np.float32(s[4000 : 4000 + SIZE]) for s in pair)
    noise, x = 0.5 * (y - x), np.stack([x, 0.6 * np.roll(x, 7)])
    return x, x + np.stack([0.5 * np.roll(noise, 5), noise])


def compute_score(metric, pair, **options):
    if metric == "mbstoi":
        return mbstoi(pair.reference, pair.degraded, pair.rate)
    audiogram = Audiogram(pair.levels, pair.frequencies)
    options |= {"audiogram": audiogram, "full_scale_db_spl": pair.full_scale_db_spl}
    return getattr(jaxstoi, metric)(pair.reference[0], pair.degraded[0], pair.rate, **options)


def run_command(line, exit_code):
    result = CliRunner().invoke(app, line.split())
    assert result.exit_code == exit_code, result.output
    return " ".join(result.output.split())


def test_mbstoi_matches_pyclarity(binaural_pair, score_with_pyclarity):
    x, y = binaural_pair
    cases = [(x, y), (x, y[::-1]), (x, y * [[1], [0]]), (x * [[0], [1]], y), (x, 0 * y), (x, x)]
    cases += [(x[:, :22999], y[:, :22999]), (x[[0, 0]], y[[0, 0]])]
    for pair in (Pair(*case, RATE) for case in cases):
        assert_close(compute_score("mbstoi", pair), score_with_pyclarity("mbstoi", pair), 4e-5)


@pytest.mark.parametrize("metric", ["haspi", "hasqi"])
def test_haspi_and_hasqi_match_pyclarity(binaural_pair, score_with_pyclarity, metric):
    x, y = binaural_pair
    late = np.pad(y, ((0, 0), (900, 0)))[:, :SIZE]
    for pair in [
        Pair(x, y, RATE),
        Pair(x * (np.arange(SIZE) > 3000), 8 * late, RATE, SLOPING),
        Pair(10 * x, 300 * y, RATE, [60, 75, 100], [125, 1500, 8000], 75.0),
        Pair(x, y, RATE, [90] * 6),  # both signals are inaudible
    ]:
        assert_close(
            compute_score(metric, pair, noise=False), score_with_pyclarity(metric, pair), 1e-5
        )


@pytest.mark.parametrize(("metric", "rate"), [("mbstoi", 8000), ("haspi", 44100), ("hasqi", 24000)])
def test_float64_matches_pyclarity_at_other_rates(
    binaural_pair, score_with_pyclarity, metric, rate, x64
):
    x, y = (
        signal.resample_poly(np.float64(s[:, :16000]), rate, RATE, axis=1) for s in binaural_pair
    )
    truncated = y * (np.arange(y.shape[1]) < 0.4 * rate)  # the filters' outputs decay to zero
    for pair in (Pair(x, 3 * y, rate, SLOPING), Pair(x, truncated, rate)):
        assert_close(
            compute_score(metric, pair, noise=False), score_with_pyclarity(metric, pair), 1e-6
        )


@pytest.mark.parametrize("metric", ["haspi", "hasqi"])
def test_noise_is_deterministic_and_matches_pyclarity_mean(
    binaural_pair, score_with_pyclarity, metric
):
    pair = Pair(*binaural_pair, RATE, SLOPING)
    np.random.seed(0)  # noqa: NPY002 - pyclarity draws from this
    mean = np.mean([score_with_pyclarity(metric, pair, noise=True) for _ in range(2)])
    first, repeated, noiseless = (
        compute_score(metric, pair, noise=noise) for noise in (True, True, False)
    )
    assert first == repeated != noiseless
    assert_close(first, mean, 0.005)


def test_per_item_and_per_ear_audiograms_do_not_recompile(binaural_pair):
    x, y = (np.stack([s] * 3) for s in binaural_pair)
    sloping, flat = (haspi(*binaural_pair, RATE, audiogram=Audiogram(a)) for a in (SLOPING, FLAT))
    assert np.abs(sloping - flat).min() > 0.01
    with record_compilations() as names:
        per_ear = haspi(x, y, RATE, audiogram=Audiogram([SLOPING, FLAT]))
        per_item = haspi(x, y, RATE, audiogram=Audiogram([[FLAT], [SLOPING], [FLAT]]))
        haspi(
            *binaural_pair, RATE, audiogram=Audiogram([10, 80], [500, 4000]), full_scale_db_spl=90
        )
    assert not names
    assert_close(per_ear, [[np.asarray(sloping)[0], np.asarray(flat)[1]]] * 3)
    assert_close(per_item, [flat, sloping, flat])


def test_an_audiogram_is_a_pytree():
    slopes = jax.grad(lambda a: a.at([1000])[0])(Audiogram([20, 60], [500, 2000]))
    assert_close(slopes.levels, [0.5, 0.5])
    assert Audiogram.standard("s2").at().tolist() == pytest.approx([20, 20, 25, 55, 95, 95])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: Audiogram([20, 30]), "one for each frequency"),
        (lambda x: Audiogram([-40] * 6), "from -20 to 130 dB HL.*got -40"),
        (lambda x: Audiogram([20, None], [500, 1000]), "got nan"),
        (lambda x: Audiogram([20, 30], [0.5, 1]), "not kHz"),
        (lambda x: haspi(x, x, RATE, audiogram="N8"), "N1 to N7"),
        (lambda x: haspi(x, x, RATE, audiogram=[FLAT] * 3), "the audiogram.*has shape"),
        (lambda x: hasqi(x, x, RATE, full_scale_db_spl=None), "need a sound level"),
        (lambda x: hasqi(*np.zeros((2, 121 * RATE)), RATE), "up to 120 s.*`window`"),
        (lambda x: mbstoi(x[0], x[0], RATE), r"needs \(\.\.\., 2, time\)"),
        (lambda x: mbstoi(x.T, x.T, RATE), "Transpose"),
    ],
)
def test_invalid_arguments_raise(binaural_pair, call, message):
    with pytest.raises(ValueError, match=message):
        call(binaural_pair[0])


@pytest.fixture
def stereo_files(binaural_pair, write_audio):
    """The decoded samples of the stereo files x.wav and y.wav. mono.wav is y's left ear."""
    write_audio("mono.wav", binaural_pair[1][0])
    return write_audio("x.wav", binaural_pair[0].T).T, write_audio("y.wav", binaural_pair[1].T).T


def test_each_ear_of_a_file_gets_its_listeners_audiogram(stereo_files, write_audio):
    x, y = stereo_files
    frequencies, mild, severe = [250, 500, 1000, 2000, 3000, 4000, 6000, 8000], [10] * 8, [60] * 8
    listeners = {
        name: {"audiogram_cfs": frequencies, "audiogram_levels_l": a, "audiogram_levels_r": b}
        for name, a, b in [("L1", mild, severe), ("L2", severe, mild)]
    }
    Path("listeners.json").write_text(json.dumps(listeners))
    write_audio("left.wav", x[0])
    rows = "degraded,reference,listener\ny.wav,x.wav,L1\ny.wav,x.wav,L2\nmono.wav,left.wav,L2\n"
    Path("list.csv").write_text(rows)
    output = run_command(
        "score list.csv -m stoi,haspi,mbstoi --audiogram listeners.json -o a.csv", 1
    )
    assert "RMS is 1 was played at 100 dB SPL" in output
    table, expected_haspi = pd.read_csv("a.csv"), np.asarray(haspi(x, y, RATE, audiogram=[10] * 6))
    assert_close(table["haspi"], expected_haspi[[0, 1, 0]])
    assert_close(table["mbstoi"], [mbstoi(x, y, RATE)] * 2 + [np.nan], equal_nan=True)
    assert_close(table["stoi"], [max(jaxstoi.stoi(x, y, RATE))] * 3)
    assert "has 1 channel, and a binaural measure needs two" in table["error"][2]

    assert "audiograms was" in run_command("score list.csv --audiogram N3 -o a.csv --resume", 2)
    Path("list.csv").write_text(rows.replace("L1", "L9"))
    assert "the listener 'L9'" in run_command("score list.csv --audiogram listeners.json", 2)
    assert "a column 'listener'" in run_command(
        "score y.wav -r x.wav --audiogram listeners.json", 2
    )
    assert "is for haspi and hasqi" in run_command("score y.wav -r x.wav -m stoi --audiogram N3", 2)


def test_listener_ids_are_case_sensitive(stereo_files):
    def score_listeners(ids, audiograms):
        manifest = pd.DataFrame({"degraded": "y.wav", "reference": "x.wav", "listener": ids})
        return jaxstoi.score(manifest, metrics="haspi", audiogram=audiograms)["haspi"]

    actual = score_listeners(["Ab", "AB", "3.0"], {"Ab": SLOPING, "AB": FLAT, 3: FLAT})
    assert_close(
        actual, [max(haspi(*stereo_files, RATE, audiogram=a)) for a in (SLOPING, FLAT, FLAT)]
    )
    with pytest.raises(ValueError, match="no audiogram for the listener 'AB'"):
        score_listeners(["Ab", "AB"], {"Ab": SLOPING})
    with pytest.raises(ValueError, match=r"'1\.1' and '1\.10' have the same ID"):
        score_listeners(["1.1"], {"1.1": SLOPING, "1.10": FLAT})


def test_two_audiograms_for_two_files_are_per_ear(stereo_files):
    options = {"reference": "x.wav", "metrics": "haspi"}
    sloping, flat = (np.asarray(haspi(*stereo_files, RATE, audiogram=a)) for a in (SLOPING, FLAT))
    per_ear = jaxstoi.score(["y.wav"] * 2, audiogram=Audiogram([FLAT, SLOPING]), **options)
    assert_close(per_ear["haspi"], [max(flat[0], sloping[1])] * 2)
    per_file = jaxstoi.score(["y.wav"] * 2, audiogram=Audiogram([[FLAT], [SLOPING]]), **options)
    assert_close(per_file["haspi"], [max(flat), max(sloping)])


@pytest.mark.parametrize(
    "text",
    [
        "20,22,5,35,47,5,55,60",
        "2,5,7,5,10,15,20,25",
        "20,0,25,0,35,45,55,60",
        "20,25, 22,75, 35, 45, 55, 60",
        "20,22,5,35,45,55,60",
    ],
)
def test_decimal_commas_in_an_audiogram_are_rejected(binaural_pair, text):
    with pytest.raises(ValueError, match="decimal commas"):
        haspi(*binaural_pair, RATE, audiogram=text)


@pytest.mark.parametrize(
    "text",
    [
        "20,25,35,45,50,55,60,65",
        "0,0,5,5,10,5,15,20",
        "20, 22, 5, 35, 47, 5, 55, 60",
        "20,22.5,35,47.5,55,60",
    ],
)
def test_unambiguous_audiogram_text_is_parsed(binaural_pair, text):
    expected = haspi(*binaural_pair, RATE, audiogram=json.loads(f"[{text}]"))
    assert_close(haspi(*binaural_pair, RATE, audiogram=text), expected, 0)


def test_compare_takes_an_audiogram(stereo_files, write_audio):
    x, y = stereo_files
    for name, samples in {"clean": x, "plain": y, "aided": 4 * y}.items():
        write_audio(f"{name}/a.wav", samples.T, subtype="FLOAT")
    result = jaxstoi.compare(["plain", "aided"], reference="clean", metrics="haspi", audiogram=FLAT)
    assert_close(
        result.summary["mean"], [max(haspi(x, g * y, RATE, audiogram=FLAT)) for g in (1, 4)]
    )
    assert "100 dB SPL" in " ".join(result.notes)


def test_alignment_keeps_the_delay_between_the_ears(stereo_files, write_audio):
    x, y = stereo_files
    y = np.stack([y[0], np.roll(y[1], 12)])
    write_audio("late.wav", np.pad(y, ((0, 0), (800, 200))).T)
    table = jaxstoi.score("late.wav", reference="x.wav", metrics="mbstoi")
    assert_close(table["mbstoi"], mbstoi(x, y, RATE))
    assert (table["lag_ms"][0], "channel" in table) == (50, False)


def test_out_of_range_levels_and_long_files_are_error_rows(stereo_files, write_audio):
    output = run_command("score y.wav -r x.wav -m haspi --full-scale-db-spl 60", 1)
    level = 60 + 10 * np.log10(np.mean(stereo_files[0][0] ** 2))
    assert f"would play at {level:.0f} dB SPL" in output
    assert "with --full-scale-db-spl" in output
    write_audio("long.wav", np.tile(stereo_files[0], 85).T)
    row = jaxstoi.score("long.wav", reference="long.wav", metrics="stoi,hasqi,mbstoi").iloc[0]
    assert_close(row[["stoi", "hasqi", "mbstoi"]], [1, np.nan, np.nan], equal_nan=True)
    assert "up to 120 s: score it in parts with `window`" in row["error"]


def test_output_above_140_db_spl_is_an_output_error(stereo_files, write_audio):
    x, y = (s[0] for s in stereo_files)
    write_audio("left.wav", x)
    at_100_db_spl = y / np.sqrt(np.mean(y**2))
    levels = [-np.inf, 0, 138, 142, 169, 600]
    names = [f"{index}.wav" for index in range(len(levels))]
    outputs = [
        write_audio(name, 10 ** ((level - 100) / 20) * at_100_db_spl, subtype="FLOAT")
        for name, level in zip(names, levels, strict=True)
    ]
    table = jaxstoi.score(names, reference="left.wav", metrics="haspi,hasqi", align="never")
    for metric in (haspi, hasqi):
        scores = [metric(x, output, RATE) for output in outputs[:4]]  # arrays have no limit
        assert np.isfinite(scores).all()
        assert_close(table[metric.__name__], scores[:3] + [np.nan] * 3, equal_nan=True)
    assert table["error_code"][3:].tolist() == ["output:wrong_level"] * 3
    assert "the degraded signal would play at 169 dB SPL" in table["error"][4]

    write_audio("loud.wav", 32768 * x, subtype="FLOAT")
    table = jaxstoi.score(names[4], reference="loud.wav", metrics="haspi")
    assert table["error_code"][0] == "reference:wrong_level"


_resample = jax.jit(fourier.resample_by_dft, static_argnums=3)
parametrize_platform = pytest.mark.parametrize("is_cpu", [True, False], ids=["cpu", "accelerator"])


@parametrize_platform
@given(length=st.integers(2, 300), new_length=st.integers(2, 200))
def test_resampling_at_a_traced_length_matches_scipy(is_cpu, length, new_length):
    x = np.random.default_rng(length).normal(size=(2, 300)) * (np.arange(300) < length)
    with for_cpu(is_cpu):
        actual = np.asarray(_resample(np.complex64(x[:1] + 1j * x[1:]), length, new_length, 200))[0]
    expected = signal.resample(x[:, :length], new_length, axis=1)
    assert_close([actual.real[:new_length], actual.imag[:new_length]], expected)


@parametrize_platform
@pytest.mark.parametrize("design", [signal.cheby2(7, 30, 0.11), signal.butter(2, 0.002, "high")])
def test_recursive_filters_match_scipy(design, is_cpu):
    x = np.random.default_rng(0).normal(size=5001).astype(np.float32)
    with for_cpu(is_cpu):
        actual = jax.jit(lambda x: recursions.filter_signal(design, x))(x)
    assert_close(actual, signal.lfilter(*design, x))


@parametrize_platform
def test_gammatones_match_a_cascade_of_complex_poles(is_cpu):
    x, length = np.random.default_rng(0).normal(size=4608).astype(np.float32), 4001
    bandwidths = np.float32(np.resize([1, 4], gammatone.BAND_COUNT))

    @jax.jit
    def apply_filters(x):
        def apply_filter(inputs):
            return [
                *map(recursions.unfold_signal, gammatone.apply_filter(*inputs, columns, length))
            ]

        columns = recursions.fold_signal(x)
        return jax.lax.map(apply_filter, (gammatone.build_filters(columns), bandwidths))

    with for_cpu(is_cpu):
        outputs, powers = map(np.asarray, apply_filters(x))
    for band, center in enumerate(gammatone.CENTER_FREQUENCIES):
        radius = np.exp(-2 * np.pi * 1.019 * (24.7 + center / 9.26449) * bandwidths[band] / 24000)
        pole = radius * np.exp(2j * np.pi * center / 24000)
        expected = x * (2 * (1 - radius) ** 4 / (1 + 2 * radius) ** 2)
        for numerator in ([1, 2 * pole], [1, 2 * pole], [1], [1]):
            expected = signal.lfilter(numerator, [1, -pole], expected)
        expected[length:], peak = 0, np.abs(expected).max()
        assert_close(outputs[band] / peak, expected.real / peak, 2e-6)
        assert_close(powers[band] / peak**2, np.abs(expected / peak) ** 2, 4e-6)


@pytest.mark.parametrize(("size", "max_lag"), [(50, 20), (50, 49), (2003, 20)])
def test_cross_correlation_matches_numpy(size, max_lag):
    x, y = np.random.default_rng(0).normal(size=(2, size)).astype(np.float32)
    actual = jax.jit(correlation.compute_cross_correlation, static_argnums=2)(x, y, max_lag)
    assert_close(actual, np.correlate(np.pad(y, max_lag), x), 1e-3)


def test_best_delay_of_a_flat_peak_matches_float64():
    rng, smooth = np.random.default_rng(0), signal.butter(4, 0.0005, output="sos")
    x, y = np.float32(1 + signal.sosfilt(smooth, rng.normal(size=(2, 40, 30000))))
    x, y = (np.float32(s * np.hanning(30000)) for s in (x, x + 5 * (y - 1)))
    actual = jax.jit(jax.vmap(lambda x, y: correlation.find_best_delay(x, y, 200)))(x, y)
    sums = [
        signal.correlate(np.pad(b, 200), a, "valid") for a, b in np.stack([x, y], 1, dtype=float)
    ]
    np.testing.assert_array_equal(actual, np.argmax(np.array(sums)[:, :-1], 1) - 200)
