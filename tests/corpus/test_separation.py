"""Separated sources: `best_permutation` for arrays, and `sources` for files."""

from pathlib import Path

import fast_bss_eval.numpy
import jax
import numpy as np
import pandas as pd
import pytest

import jaxstoi
from jaxstoi import best_permutation, compare, score
from tests.support.commands import parse_table, run_command
from tests.support.oracles import assert_close, compute_expected_score


@pytest.fixture(scope="module")
def separated_sources(pairs):
    """Three talkers, an estimate of each with crosstalk from the others, and pystoi's scores."""
    clean = np.round(pairs[0][:, 4000:28000] * 2**15) / 2**15
    outputs = np.round((0.8 * clean + 0.2 * clean.sum(0)) * 2**15) / 2**15
    return (
        clean,
        outputs,
        np.array([compute_expected_score("stoi", *p) for p in zip(clean, outputs, strict=True)]),
    )


@pytest.mark.parametrize("measure", ["stoi", jaxstoi.stoi])
def test_permutation_is_chosen_per_mixture(separated_sources, measure):
    clean, outputs, expected_scores = separated_sources
    permutations = np.array([[0, 1, 2], [1, 2, 0], [2, 1, 0]])
    result = best_permutation(measure, np.stack([clean] * 3), outputs[permutations], 16000)
    assert_close(result.scores, [expected_scores] * 3)
    np.testing.assert_array_equal(result.order, permutations.argsort())


def test_permutation_matches_fast_bss_eval():
    rng = np.random.default_rng(0)
    sources = rng.normal(size=(20, 4, 500))
    outputs = rng.random((20, 4, 4)) @ sources
    scores, order = fast_bss_eval.numpy.si_sdr(sources, outputs, return_perm=True)
    result = best_permutation(jaxstoi.si_sdr, sources, outputs, 16000)
    np.testing.assert_array_equal(result.order, order)
    assert_close(result.scores, scores, 1e-3)


def test_a_loss_under_jit_with_padding(separated_sources):
    clean, outputs, _ = (np.float32(side)[None] for side in separated_sources)
    outputs[..., 20000:], lengths = np.nan, np.array([20000])

    def compute_loss(y, lengths):
        return best_permutation(jaxstoi.si_sdr_loss, clean, y, 16000, lengths=lengths).scores

    value, gradient = jax.jit(jax.value_and_grad(compute_loss))(outputs[:, [1, 2, 0]], lengths)
    expected = jax.value_and_grad(lambda y: jaxstoi.si_sdr_loss(clean, y, lengths=20000))(outputs)
    assert_close(value, expected[0])
    assert_close(gradient, expected[1][:, [1, 2, 0]])


def test_invalid_shapes_raise(separated_sources):
    clean, outputs, _ = separated_sources
    with pytest.raises(ValueError, match="sources, time"):
        best_permutation("stoi", clean.T, outputs.T, 16000)
    with pytest.raises(ValueError, match="one value for each mixture"):
        best_permutation("stoi", clean, outputs, 16000, lengths=[9000] * 3)


@pytest.fixture
def librimix(separated_sources, write_audio):
    """Write mixtures `a` (outputs in order) and `b` (swapped). Return the expected scores."""
    clean, outputs, expected_scores = separated_sources
    for name, order in {"a": [0, 1], "b": [1, 0]}.items():
        for source_index, source in enumerate(["s1", "s2"]):
            write_audio(f"set/{source}/{name}.wav", clean[source_index])
            write_audio(f"out/{source}/{name}.wav", outputs[order[source_index]])
        write_audio(f"set/mix/{name}.wav", clean[:2].sum(0))
        write_audio(f"stereo/{name}.wav", outputs[order].T)
        write_audio(f"stereo_set/{name}.wav", clean[:2].T)
    return expected_scores[:2]


@pytest.mark.parametrize("reference", ["set", "stereo_set"])
@pytest.mark.parametrize("degraded", ["out", "stereo"])
def test_sources_as_directories_or_channels(librimix, degraded, reference):
    result = run_command("score", degraded, "-r", reference, "--sources", "s1,s2", "-m", "stoi")
    table = parse_table(result)
    assert_close(table["stoi"], np.tile(librimix, 2))
    assert table["source"].tolist() == ["s1", "s2"] * 2
    assert table["order"].tolist() == ["s1,s2"] * 2 + ["s2,s1"] * 2
    assert table["degraded"][2] == {"out": "out/s2/b.wav", "stereo": "stereo/b.wav"}[degraded]
    assert "50% of the mixtures" in result.stderr


def test_delayed_outputs_at_another_rate_are_matched(librimix, separated_sources, write_audio):
    for source, output in zip(["s2", "s1"], separated_sources[1], strict=False):
        write_audio(f"out/{source}/b.wav", np.repeat(np.pad(output, (400, 0)), 2), 32000)
    table = score("out", reference="set", sources="s1,s2", metrics="stoi")
    assert table["order"][2] == "s2,s1"
    assert_close(table["lag_ms"][2:], 25, 0.1)
    assert_close(table["stoi"][2:], librimix, 0.01)


def test_compare_averages_the_sources_and_counts_a_missing_one(librimix, separated_sources):
    Path("out/s1/b.wav").unlink()  # the estimate of the second talker
    systems = {"mixture": "set/mix", "ours": "out"}
    result = compare(
        systems, reference="set", sources=["s1", "s2"], metrics="stoi", output="result"
    )
    mixture_score = np.mean(
        [
            compute_expected_score("stoi", x, separated_sources[0][:2].sum(0))
            for x in separated_sources[0][:2]
        ]
    )
    assert_close(result.summary["mean"], [mixture_score, (2 * librimix[0] + librimix[1]) / 4])
    assert result.summary[["n", "missing"]].to_numpy().tolist() == [[2, 0], [2, 1]]
    tables = {
        n: score(p, reference="set", sources="s1,s2", metrics="stoi") for n, p in systems.items()
    }
    shuffled = {name: table.sort_values("stoi") for name, table in tables.items()}
    with pytest.raises(ValueError, match="cannot be scored again"):
        compare(tables, metrics="estoi")
    for scored_input in (tables, shuffled, "result/scores.csv"):
        pd.testing.assert_frame_equal(compare(scored_input).summary, result.summary, atol=1e-5)
    Path("out/s2/b.wav").unlink()
    result = compare(systems, reference="set", sources="s1,s2", metrics="stoi", output="again")
    assert_close(compare("again/scores.csv").summary["mean"][1], librimix.sum() / 4)


@pytest.mark.parametrize("suffixes", [("_s1", "_s2"), ("-est1", "-est2"), ("_s2",)])
def test_a_copy_of_the_mixture_is_not_scored_for_its_estimates(
    librimix, separated_sources, write_audio, suffixes
):
    write_audio("flat/a.wav", separated_sources[0][:2].sum(0))
    for suffix, estimate in zip(suffixes, separated_sources[1], strict=False):
        write_audio(f"flat/a{suffix}.wav", estimate)
    with pytest.raises(ValueError, match="layout NAME_SOURCE beside NAME"):
        score("flat", reference="set", sources="s1,s2")


def test_channel_count_must_match_the_source_count(librimix):
    assert "one channel" in score("out", reference="set/mix", sources="s1,s2")["error"][0]
    assert "2 channels, for 3" in score("stereo", reference="set", sources="s1,s2,mix")["error"][2]
    with pytest.raises(ValueError, match="needs references"):
        score("out", sources="s1,s2")
