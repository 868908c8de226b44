"""A direct float64 STOI predictor on the literal front end, without blocks or masks."""

import numpy as np
from scipy import ndimage, special

import jaxstoi
from jaxstoi.numerics import literal

BIN_FREQUENCIES = np.arange(7, 219) * 10_000 / 512


def build_triangular_filters(positions, count):
    centers = np.linspace(positions[0], positions[-1], count)
    return np.transpose(
        [np.interp(positions, centers, unit_vector) for unit_vector in np.eye(count)]
    )


def compute_weighted_means(values, weights):
    return values @ weights / weights.sum(0)


def detect_speech(signal, use_sustained_level=True):
    """Return the indices of the speech frames of `signal`, and the energy that sets its level."""
    energies = np.square(literal.compute_windowed_frames(signal)).sum(1)
    level_energy = energies.max()
    if use_sustained_level:
        level_energy = max(energies[n : n + 17 : 8].min() for n in range(len(energies) - 16))
    return list(np.flatnonzero(energies > level_energy / 1e4)), level_energy


def compute_frame_features(signal, use_sustained_level):
    (kept_indices, level_energy), low_frequencies = (
        detect_speech(signal, use_sustained_level),
        BIN_FREQUENCIES[:96],
    )
    frames = literal.compute_windowed_frames(literal.remove_silence(signal, kept_indices))
    powers = np.abs(np.fft.rfft(frames, 512)[:, 7:219]) ** 2 / (256 * level_energy)
    envelope = (
        np.log(
            compute_weighted_means(
                powers, build_triangular_filters(np.log(BIN_FREQUENCIES + 250), 24)
            )
            + 1e-10
        )
        + 12
    ) / 3.5

    magnitudes, filters = (
        np.sqrt(powers[:, :96] + 1e-10),
        build_triangular_filters(low_frequencies, 8),
    )
    harmonics = 1.8 * (magnitudes / (compute_weighted_means(magnitudes, filters) @ filters.T) - 1)
    periods = np.linspace(1 / 400, 1 / 74, 96)
    combs = np.cos(2 * np.pi * periods[:, None] * low_frequencies)
    combs -= combs.mean(1, keepdims=True)
    strengths = harmonics @ combs.T / 48
    probabilities = special.softmax(12 * strengths, axis=1)
    pitch = np.c_[
        compute_weighted_means(
            harmonics * (probabilities @ combs), build_triangular_filters(low_frequencies, 12)
        ),
        2 * strengths.max(1) - 1,
        probabilities @ np.log(170 * periods) * 2,
    ]
    gaps = np.log(np.diff(kept_indices, prepend=kept_indices[0] - 1).clip(max=17))[:-1, None]
    centers = (np.array(kept_indices) + 1) * 0.0128
    return [
        values[: len(frames) // 4 * 4] for values in (envelope, harmonics, pitch, gaps, centers)
    ]


def predict_map(degraded, rate=16000, model=None):
    """Return each step's STOI, ESTOI, weight and time for `degraded`, as rows."""
    arrays = (model or jaxstoi.StoiPredictor.default()).arrays

    def apply_dense(name, *inputs):
        return np.hstack(inputs) @ np.float64(arrays[name]) + np.float64(arrays[f"{name}_bias"])

    has_two_stages, signal = "pooled" in arrays, literal.resample(np.float64(degraded), rate)
    envelope, harmonics, pitch, gaps, centers = compute_frame_features(
        signal, use_sustained_level=has_two_stages
    )
    step_count = len(envelope) // 4
    embedding = apply_dense("frame", harmonics, envelope - envelope.mean(1, keepdims=True)).clip(0)
    state = apply_dense("step", np.hstack([embedding, pitch, gaps]).reshape(step_count, -1))
    step_envelopes = envelope.reshape(step_count, 4, 24)
    local_mean = np.array(
        [step_envelopes[max(n - 9, 0) : n + 10].mean((0, 1)) for n in range(step_count)]
    )
    state += apply_dense(
        "contrast", 2.5 * (step_envelopes - local_mean[:, None]).reshape(step_count, -1), local_mean
    )
    dilations = (1, 2, 4, 8, 16, 1, 2, 4) if has_two_stages else (1, 2, 4, 8, 16, 1)
    for layer_index, dilation in enumerate(dilations):
        if layer_index == 6:
            projected = apply_dense("traits", state.clip(0)).clip(0)
            window_centers = [
                [m for m in range(n - 36, n + 37, 9) if 0 <= m < step_count]
                for n in range(step_count)
            ]
            pools = [
                np.vstack([projected[max(m - 4, 0) : m + 5] for m in indices])
                for indices in window_centers
            ]
            state = state + apply_dense("pooled", [pool.mean(0) for pool in pools])
        taps = (ndimage.shift(state.clip(0), (n, 0), order=0) for n in (dilation, 0, -dilation))
        state = state + apply_dense(f"convolution_{layer_index}", *taps)
    output = apply_dense("output", apply_dense("hidden", state.clip(0)).clip(0))
    values, weights = special.expit(output[:, 1:]), np.logaddexp(0, output[:, 0]) + 1e-4
    return np.array([values[:, :15].mean(1), values[:, 15], weights, centers[2::4] - 0.0064])


def predict_scores(*arguments, **options):
    """Return STOI and ESTOI. `arguments` and `options` are those of `predict_map`."""
    *values, weights, _ = predict_map(*arguments, **options)
    return np.average(values, 1, weights)


def find_worst_stretch(*arguments):
    """Return the mean STOI, start and end of the 20 steps that lower the estimate the most.

    `arguments` are those of `predict_map`.
    """
    values, _, weights, seconds = predict_map(*arguments)
    deficits = weights * (np.average(values, weights=weights) - values)
    first = np.argmax([deficits[n : n + 20].sum() for n in range(max(len(values) - 19, 1))])
    span = slice(first, first + 20)
    times = seconds[span][0] - 0.0256, seconds[span][-1] + 0.0256
    return np.array([np.average(values[span], weights=weights[span]), *times])
