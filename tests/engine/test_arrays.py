"""Input arrays: shapes, dtypes, padding, levels and invalid items."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxstoi import ScoreMap, estoi, ni_stoi, stoi, stoi_loss
from jaxstoi.engine.audio import split_into_windows
from jaxstoi.numerics import literal
from tests.support.oracles import METRICS, assert_close, compute_expected_score, compute_score

LENGTHS = np.array([48000, 30001, 17777])


@pytest.fixture(params=["cpu", "host to accelerator", "on accelerator"])
def to_array(request):
    """A function that converts an array for one of the three dispatch paths."""
    if request.param != "cpu":
        request.getfixturevalue("as_accelerator")
    return jnp.asarray if request.param == "on accelerator" else np.asarray


def fill_padding(signals, padding_value):
    return np.where(np.arange(signals.shape[1]) < LENGTHS[:, None], signals, padding_value)


@pytest.mark.parametrize("metric", METRICS)
def test_padding_is_ignored(pairs, metric, to_array):
    expected = [
        compute_expected_score(metric, x[:n], y[:n])
        for x, y, n in zip(*pairs, LENGTHS, strict=True)
    ]
    for padding_value in (0, np.nan, np.random.default_rng(0).normal(scale=100, size=48000)):
        x, y = (to_array(fill_padding(signals, padding_value)) for signals in pairs)
        assert_close(compute_score(metric, x, y, lengths=to_array(LENGTHS)), expected)


def test_leading_axes(pairs, to_array):
    x, y = pairs
    expected = np.array([[compute_expected_score("stoi", a, b) for b in y] for a in x])
    assert stoi(to_array(x[0]), to_array(y[0]), 16000).shape == ()
    assert_close(stoi(to_array(x[0]), to_array(y), 16000), expected[0])
    assert_close(
        stoi(to_array(x[:2, None]), to_array(np.stack([y, y])), 16000, lengths=[[48000]]),
        expected[:2],
    )
    assert stoi(to_array(x[:0]), to_array(y[:0]), 16000, lengths=[]).shape == (0,)


@pytest.mark.parametrize(
    ("reference", "degraded", "lengths", "message"),
    [
        ((3, 1, 8000), (3, 8000), None, r"\(3, 1, 8000\).*\(3, 8000\).*rank"),
        ((3, 8000), (8000,), None, "rank"),
        ((2, 8000), (3, 8000), None, "broadcast"),
        ((3, 3, 8000), (3, 3, 8000), [8000] * 3, r"lengths has shape \(3,\)"),
        ((3, 8000), (3, 8000), [8000] * 2, r"lengths has shape \(2,\)"),
        ((16000, 2), (16000, 2), None, r"\(16000, 2\).*last axis.*0\.41 s"),
        ((100,), (100,), None, r"\(100,\).*last axis.*6554 samples"),
        ((), (), None, "last axis"),
        ((80000,), (81360,), None, r"80000.*81360.*jaxstoi\.score"),
    ],
)
def test_invalid_shapes_raise(reference, degraded, lengths, message):
    with pytest.raises(ValueError, match=message):
        stoi(np.ones(reference), np.ones(degraded), 16000, lengths=lengths)


def test_the_shortest_input_has_a_score():
    x = np.random.default_rng(0).normal(size=6554)
    assert_close([stoi(x, x, 16000), jax.jit(stoi, static_argnums=2)(x, x, 16000)], 1)
    with pytest.raises(ValueError, match="6554"):
        stoi(x[1:], x[1:], 16000)


def test_errors_for_ragged_lists_and_paths_suggest_score():
    with pytest.raises(ValueError, match=r"jaxstoi\.score"):
        ni_stoi([np.ones(8000), np.ones(9000)], 16000)
    with pytest.raises(TypeError, match=r"jaxstoi\.score"):
        ni_stoi("speech.wav", 16000)


@pytest.mark.parametrize("metric", METRICS)
def test_only_the_invalid_item_is_nan(pairs, metric, to_array):
    def corrupt_signals(signals, index, value):
        signals = signals.copy()
        signals[1, index] = value
        return signals

    x, y = pairs
    expected = [
        compute_expected_score(metric, x[0], y[0]),
        np.nan,
        compute_expected_score(metric, x[2], y[2]),
    ]
    cases = [
        (x, corrupt_signals(y, index, value), 48000)
        for index in (0, 20000, -1)
        for value in (np.nan, np.inf)
    ]
    cases += [(x, y, length) for length in (6553, 0)]
    cases += [
        (corrupt_signals(x, index, 0), corrupt_signals(y, index, 0), 48000)
        for index in (slice(None), slice(5000, None))
    ]
    if metric != "ni_stoi":
        cases += [
            (corrupt_signals(x, -1, np.nan), y, 48000),
            (corrupt_signals(x, slice(None), 0), y, 48000),
        ]
    for reference, degraded, length in cases:
        lengths = to_array([48000, length, 48000])
        scores = compute_score(metric, to_array(reference), to_array(degraded), lengths=lengths)
        assert_close(scores, expected, equal_nan=True)


def test_lengths_must_be_sample_counts(pairs):
    with pytest.raises(TypeError, match="integers"):
        stoi(*pairs, 16000, lengths=[1.0, 0.5, 0.9])
    with pytest.raises(ValueError, match="counts each item's valid samples"):
        stoi(*pairs, 16000, lengths=2**32 + 48000)


@pytest.mark.parametrize("lengths", [[48001, 48000, 9000], [-1, 48000, 9000], [3, 3, 2], [1, 1, 0]])
def test_impossible_lengths_never_give_a_loss_of_zero(pairs, lengths):
    def compute_loss(lengths):
        return stoi_loss(*pairs, 16000, lengths=lengths)

    for concrete in (lengths, jnp.array(lengths)):
        with pytest.raises(ValueError, match="not seconds or shares"):
            compute_loss(concrete)
    assert np.isnan(jax.jit(compute_loss)(np.array(lengths)))


@pytest.mark.parametrize("dtype", ["int16", "int32", "uint8", "float16", "bfloat16"])
def test_dtypes(pair, dtype, to_array):
    """The threshold noise is close to the speech level, to detect a wrong full scale."""
    scale, offset = {"int16": (2**15, 0), "int32": (2**31, 0), "uint8": (2**7, 128)}.get(
        dtype, (1, 0)
    )
    stored = (pair[1] * scale + offset).astype(jnp.dtype(dtype))
    score = ni_stoi(to_array(stored), 16000, full_scale_db_spl=45)
    audio = (stored.astype(float) - offset) / scale
    assert score.dtype == np.float32
    assert_close(score, compute_expected_score("ni_stoi", audio, audio, level=45))


def test_lists_strides_and_byte_order(pair):
    x, y = pair
    expected = compute_expected_score("stoi", x, y)
    assert_close(stoi(x.tolist(), y.tolist(), 16000), expected)
    assert_close(stoi(*np.stack(pair, axis=1).T, 16000), expected)
    assert_close(stoi((x * 2**15).astype(">i2"), y.astype(">f4"), 16000), expected)


def test_torch_tensors(pair):
    torch = pytest.importorskip("torch")
    x, y = torch.tensor(pair[0]), torch.tensor(pair[1]).bfloat16()
    expected = compute_expected_score("stoi", pair[0], y.double().numpy())
    assert_close(stoi(x, y, 16000, lengths=torch.tensor(48000)), expected)
    with torch.no_grad():
        assert_close(stoi(x.requires_grad_(), y, 16000), expected)


@pytest.mark.parametrize("samples", [np.ones(8000, np.int64), [1] * 8000, np.ones(8000, complex)])
def test_dtypes_without_a_full_scale(samples):
    with pytest.raises(TypeError, match="full scale"):
        ni_stoi(samples, 16000)


@given(st.sampled_from([1e-25, 1e-6, 1, 32768, 1e25]), st.sampled_from([1e-6, 32768, 1e-25]))
def test_scores_are_invariant_to_gain(pair, reference_gain, degraded_gain):
    for metric in ("stoi", "estoi"):
        score = compute_score(metric, pair[0] * reference_gain, pair[1] * degraded_gain)
        assert_close(score, compute_expected_score(metric, *pair))


def test_dropouts(pair):
    x, y = pair
    y = np.where((np.arange(y.size) // 16000) == 1, 0, y)
    assert_close(stoi(x, y, 16000), compute_expected_score("stoi", x, y))
    # Here pystoi's ESTOI depends on its random dither, and differs from run to run.
    assert_close(estoi(x, y, 16000), literal.estoi(x, y, 16000), 1e-3)
    assert estoi(x, y, 16000) == estoi(x, y, 16000)
    assert stoi(x, 0 * y, 16000) == estoi(x, 0 * y, 16000) == 0


def test_a_constant_envelope_contributes_zero():
    periodic = np.tile(np.random.default_rng(0).normal(size=128), 100)
    correlations = stoi(periodic, periodic, 10000, return_map=True).correlations
    assert (correlations[:, 1:] == 0).all()  # the first segment holds the signal's fade-in


def test_a_negative_score_stays_negative():
    carrier = np.random.default_rng(0).normal(size=48000)
    modulation = 0.9 * np.sin(2 * np.pi * 4 * np.arange(48000) / 16000)
    x, y = carrier * (1 + modulation), carrier * (1 - modulation)
    assert stoi(x, y, 16000) < -0.1
    assert_close(stoi(x, y, 16000), compute_expected_score("stoi", x, y))


@pytest.mark.parametrize("rate", [16000.0, np.int16(16000), np.array(16000)])
def test_rates_of_other_types(pair, rate):
    assert_close(stoi(*pair, rate, True), compute_expected_score("estoi", *pair))


@pytest.mark.parametrize("rate", [0, -16000, 16000.5, 16, 44.1, 192, np.nan, np.inf, 10**9])
def test_invalid_sample_rates_raise(pair, rate):
    with pytest.raises(ValueError, match="must be an integer in Hz"):
        stoi(*pair, rate)


def test_traced_sample_rate_raises(pair):
    with pytest.raises(TypeError, match="static"):
        jax.jit(stoi)(*pair, 16000)


def test_score_map_matches_the_literal_equations(pairs, to_array):
    x, y = pairs
    result = stoi(to_array(x), to_array(y), 16000, lengths=LENGTHS, return_map=True)
    assert isinstance(result, ScoreMap)
    assert result.correlations.shape == (3, 15, 203)
    assert_close(np.nanmean(result.correlations, axis=(1, 2)), result.score)
    for item_index, length in enumerate(LENGTHS):
        expected = literal.compute_stoi_correlations(
            x[item_index, :length], y[item_index, :length], 16000
        ).T
        segment_count = expected.shape[1]
        assert_close(result.correlations[item_index, :, :segment_count], expected, 1e-4)
        assert np.isnan(result.correlations[item_index, :, segment_count:]).all()
        center_frames = np.array(
            literal.find_speech_frames(literal.resample(x[item_index, :length], 16000))
        )[15:-15]
        assert_close(result.seconds[item_index, :segment_count], center_frames * 0.0128, 0.0128)
        assert np.isnan(result.seconds[item_index, segment_count:]).all()


@pytest.mark.parametrize("metric", ["estoi", "ni_stoi"])
def test_other_maps_average_to_the_score(pair, metric):
    result = compute_score(metric, *pair, return_map=True)
    assert_close(
        [result.score, np.nanmean(result.correlations)], compute_expected_score(metric, *pair)
    )


@given(st.lists(st.integers(0, 40), max_size=6), st.integers(1, 12), st.integers(0, 12))
def test_windows_of_a_stream_do_not_depend_on_its_blocks(block_sizes, hop, overlap):
    samples = np.arange(1.0, sum(block_sizes) + 1)
    blocks = np.split(samples, np.cumsum(block_sizes, dtype=int))
    padded_samples = [*samples, *[0] * (hop + overlap)]
    expected = [padded_samples[n : n + hop + overlap] for n in range(0, samples.size, hop)]
    assert [
        window.tolist() for window in list(split_into_windows(blocks, hop + overlap, hop))
    ] == expected
