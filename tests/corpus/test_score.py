"""`score` on arrays, and the batching behind it."""

import os
import subprocess
import sys
import textwrap
import threading
from unittest.mock import Mock

import jax
import numpy as np
import pytest

import jaxstoi
from jaxstoi.corpus import pipeline
from jaxstoi.engine import buckets, chunks, threads
from tests.conftest import record_compilations
from tests.support.oracles import METRICS, assert_close, compute_expected_score


@pytest.fixture
def sent_chunks(monkeypatch):
    """A list that records the degraded samples of each chunk that is sent to a device."""
    recorded_chunks, score_chunk = [], chunks.score_chunk

    def record_chunk(samples, *arguments):
        recorded_chunks.append(samples["degraded"])
        return score_chunk(samples, *arguments)

    monkeypatch.setattr(chunks, "score_chunk", record_chunk)
    return recorded_chunks


@pytest.fixture(scope="module")
def ragged_pairs(pairs):
    """100 pairs of 1 to 9 s."""
    rng, (x, y) = np.random.default_rng(0), (np.float32(signals.ravel()) for signals in pairs)
    spans = [
        slice(start, start + rng.integers(16000, 144000))
        for start in rng.integers(4000, 90000, 100)
    ]
    return [x[span] for span in spans], [y[span] for span in spans]


def test_rows_are_in_input_order_and_independent_of_the_batch(ragged_pairs):
    x, y = ragged_pairs
    table = jaxstoi.score(y, reference=x, sample_rate=16000)
    assert list(table) == [
        "degraded",
        "stoi",
        "estoi",
        "ni_stoi",
        "seconds",
        "speech_seconds",
        "coverage",
        "error_code",
        "error",
    ]
    assert table.seconds.tolist() == [signal.size / 16000 for signal in y]
    for metric in METRICS[:3]:
        assert_close(
            table[metric][::10],
            [compute_expected_score(metric, *pair) for pair in zip(x[::10], y[::10], strict=True)],
        )
    reversed_table = jaxstoi.score(y[::-1], reference=x[::-1], sample_rate=16000)
    np.testing.assert_array_equal(reversed_table.iloc[::-1, 1:4], table.iloc[:, 1:4])


def test_single_array_batch_iterator_and_empty_inputs(pairs):
    x, y = pairs
    expected = [compute_expected_score("stoi", x[0], signal) for signal in y]
    options = {"sample_rate": 16000, "metrics": ["stoi"]}
    assert_close(jaxstoi.score(y[0], reference=x[0], **options).stoi, expected[:1])
    assert_close(jaxstoi.score(y, reference=x[0], **options).stoi, expected)
    assert_close(jaxstoi.score(iter(y), reference=x[0].tolist(), **options).stoi, expected)
    assert jaxstoi.score([], sample_rate=16000).empty
    assert "too short" in jaxstoi.score([np.zeros(0)], sample_rate=16000).error[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sample_rate": None}, "need a sample_rate"),
        ({"metrics": "polqa"}, "no metric 'polqa'"),
        ({"metrics": "stoi"}, "needs a reference"),
        ({"reference": [np.ones(9000)] * 2}, "1 degraded signals and 2 references"),
        ({"degraded": np.ones((9000, 2))}, "last axis"),
        ({"degraded": [np.ones((9000, 2))]}, "1-D"),
        ({"window": 0}, "at least 1 s"),
        ({"align": "yes"}, "auto, always or never"),
        ({"resume": True}, "output file"),
        ({"output": "scores.xlsx"}, r"\.csv"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        jaxstoi.score(**{"degraded": [np.ones(9000)], "sample_rate": 16000, **arguments})


def test_one_pair_is_scored_in_the_calling_thread(pair, write_audio, monkeypatch):
    x, y = (samples[:40000] for samples in pair)
    monkeypatch.setattr(threads, "_get_pool", Mock(side_effect=AssertionError))
    monkeypatch.setattr(chunks, "run_chunk", Mock(side_effect=AssertionError))
    array_table = jaxstoi.score([y], reference=[x], sample_rate=16000, metrics="stoi")
    write_audio("x.wav", x)
    write_audio("y.wav", y)
    file_table = jaxstoi.score("y.wav", reference="x.wav", metrics="stoi")
    assert_close(
        [array_table.stoi[0], file_table.stoi[0]], compute_expected_score("stoi", x, y), 1e-4
    )


def test_tables_are_writable_and_share_nothing(pair):
    first, second = (
        jaxstoi.score([pair[1]], reference=[pair[0]], sample_rate=16000, metrics="stoi")
        for _ in range(2)
    )
    original = second.copy()
    first.columns.name = "edited"
    first.loc[0] = [7, 0.5, 1.0, 1.0, 0.5, "code", "message"]
    assert first.loc[0, "error"] == "message"
    assert second.equals(original)
    assert second.columns.name is None


def test_the_first_plan_runs_its_measures_in_parallel(pair, monkeypatch):
    barrier, score_items = threading.Barrier(2, timeout=30), pipeline.score_items

    def wait_and_score(*arguments):
        barrier.wait()
        return score_items(*arguments)

    monkeypatch.setattr(threads, "count_cores", lambda: 2)
    monkeypatch.setattr(pipeline, "score_items", wait_and_score)
    table = jaxstoi.score([pair[1]], reference=[pair[0]], sample_rate=16000, metrics="stoi,si_sdr")
    assert table[["stoi", "si_sdr"]].notna().all(axis=None)


def test_a_loop_over_lengths_compiles_once_for_short_clips_and_once_for_the_rest():
    noise = np.random.default_rng(0).normal(size=30 * 12000)
    with jax.default_device(jax.devices("cpu")[0]), record_compilations() as compilations:
        scores = [jaxstoi.stoi(noise[:n], noise[:n], 12000) for n in range(12000, 360000, 9973)]
    assert_close(scores, 1)
    assert compilations == ["jit(_score_clip_buffer)", "jit(score_chunk)"]


def test_workers_do_not_each_compile(as_accelerator):
    noise = np.random.default_rng(0).normal(size=50000)
    with record_compilations() as compilations:
        table = jaxstoi.score([noise] * 100, reference=noise, sample_rate=24000, metrics="stoi")
    assert_close(table.stoi, 1)
    assert len(compilations) == 1


def test_accelerator_buckets_are_few_and_add_little_padding():
    for rate in (8000, 16000, 44100):
        lengths = np.linspace(rate, 30 * rate, 2000).astype(int)
        padded = np.array([buckets.compute_bucket_length(length, rate) for length in lengths])
        assert (padded >= lengths).all()
        assert len(set(padded)) <= 12
        assert 1 - lengths.sum() / padded.sum() < 0.2


def test_the_accelerator_path_sends_pcm_and_gives_the_same_scores(ragged_pairs, request):
    x, y = ([(signal[:60000] * 2**15).astype(np.int16) for signal in side] for side in ragged_pairs)
    cpu_table = jaxstoi.score(y, reference=x, sample_rate=16000, metrics=METRICS)
    request.getfixturevalue("as_accelerator")
    sent_chunks = request.getfixturevalue("sent_chunks")
    table = jaxstoi.score(y, reference=x, sample_rate=16000, metrics=METRICS)
    assert_close(table.iloc[:, 1:-2], cpu_table.iloc[:, 1:-2])
    assert {chunk.dtype for chunk in sent_chunks} == {np.dtype(np.int16)}
    assert len(sent_chunks) < len(y) / 4  # one transfer and one wait for each chunk, not each item


@pytest.mark.parametrize("is_accelerator", [False, True])
def test_a_rectangular_batch_goes_to_the_device_as_views(
    pairs, is_accelerator, sent_chunks, request
):
    """Adjacent items are NaN and the array is misaligned in memory, to detect a wrong offset."""
    if is_accelerator:
        request.getfixturevalue("as_accelerator")
    batch = np.empty(200 * 40001 + 3, np.float32)[3:].reshape(200, -1)
    batch[:], lengths = np.resize(pairs[1][:, :40001], batch.shape), np.full(200, 40001)
    batch[1::2, :1], batch[1::2, -1:], lengths[::6] = np.nan, np.nan, 30000
    expected = [
        compute_expected_score("ni_stoi", y, y) for y in (batch[0, :30000], batch[2], batch[4])
    ]
    scores = jaxstoi.ni_stoi(batch, 16000, lengths=lengths)
    assert_close(scores, np.resize(np.c_[expected, [np.nan] * 3], 200), equal_nan=True)
    jaxstoi.score(batch, sample_rate=16000, metrics="ni_stoi")
    is_view = [np.shares_memory(chunk, batch) for chunk in sent_chunks]
    # The CPU path copies the first and last chunks of the batch.
    assert all(is_view) if is_accelerator else np.mean(is_view) > 0.5


def test_ragged_input_reuses_staging_buffers(ragged_pairs, sent_chunks):
    for _ in range(4):
        jaxstoi.score(ragged_pairs[1], sample_rate=16000, metrics="ni_stoi")
    assert len({chunk.ctypes.data for chunk in sent_chunks}) < len(sent_chunks) / 2


def run_python(code, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", **environment}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_several_devices(pairs, tmp_path):
    x, y = (np.concatenate([signals, signals[:1]]) for signals in pairs)
    np.save(tmp_path / "pairs.npy", [x, y])
    output = run_python(
        f"""
        import jax, numpy as np, jaxstoi
        from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
        from jaxstoi.engine import buckets, chunks

        x, y = np.load({str(tmp_path / "pairs.npy")!r}).astype(np.float32)
        score_chunk, used_devices = chunks.score_chunk, set()
        def record_devices(*arguments):
            result = score_chunk(*arguments)
            used_devices.update(jax.tree.leaves(result)[0].devices())
            return result
        chunks.score_chunk = record_devices
        table = jaxstoi.score(np.tile(y, (9, 1)), reference=np.tile(x, (9, 1)), sample_rate=16000)
        print(*table.stoi[-4:])
        assert len(used_devices) == 4

        stoi = lambda x, y: jaxstoi.stoi(x, y, 16000)
        for kind in (AxisType.Auto, AxisType.Explicit):
            mesh = jax.make_mesh((4,), ("batch",), (kind,))
            sharded = jax.device_put((x, y), NamedSharding(mesh, P("batch")))
            scores = stoi(*sharded)
            assert not scores.is_fully_replicated
            print(*scores.tolist())
            with jax.set_mesh(mesh):
                gradient = jax.grad(lambda y: jaxstoi.ni_stoi(y, 16000).sum())(sharded[1])
                assert np.isfinite(np.asarray(gradient)).all()
                # Host arrays do not depend on the caller's mesh.
                assert np.allclose(np.asarray(stoi(x, y)), np.asarray(scores), atol=1e-5)
        mapped = jax.shard_map(stoi, mesh=mesh, in_specs=P("batch"), out_specs=P("batch"))
        print(*jax.jit(mapped)(*sharded).tolist())
        gradient = jax.jit(jax.grad(lambda y, x: mapped(x, y).sum()))
        with jax.set_mesh(mesh):
            assert np.isfinite(np.asarray(gradient(*sharded[::-1]))).all()
        """,
        JAX_NUM_CPU_DEVICES="4",
    )
    expected = [compute_expected_score("stoi", *pair) for pair in zip(x, y, strict=True)]
    assert_close([line.split() for line in output.splitlines()], [expected] * 4)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_a_huge_batch_takes_little_memory():
    """The peak is VmHWM: a child's `ru_maxrss` starts at its parent's."""
    output = run_python(
        """
        import pathlib, numpy as np, jaxstoi
        def read_peak_kib():
            return int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
        batch = np.tile(np.random.default_rng(0).random((8, 64000), np.float32), (512, 1))
        stoi, before = jaxstoi.stoi, read_peak_kib()
        assert np.allclose(stoi(batch, batch, 16000), 1, atol=1e-5)
        print((read_peak_kib() - before) * 1024 / batch.nbytes)
        """
    )
    assert float(output) < 0.4


def test_import_changes_no_jax_config_and_defers_heavy_modules():
    output = run_python(
        """
        import sys, jaxstoi.cli
        print("jax" in sys.modules)
        import jax
        settings = dict(jax.config.values)
        jaxstoi.stoi, jaxstoi.ni_stoi
        print("pandas" in sys.modules, settings != jax.config.values)
        """
    )
    assert output.split() == ["False"] * 3


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_worker_scores_or_says_to_use_spawn():
    output = run_python(
        """
        import multiprocessing, numpy as np, jaxstoi
        def score_noise():
            noise = np.random.default_rng(0).normal(size=9000)
            return round(float(jaxstoi.stoi(noise, noise, 16000)))
        for _ in range(2):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                try:
                    print(pool.apply_async(score_noise).get(100))
                except RuntimeError as error:
                    print("spawn" in str(error))
            score_noise()
        """
    )
    assert output.split() == ["1", "True"]
