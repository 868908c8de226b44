"""The cache of executables: its entries, its keys, and its use across processes."""

import functools
import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np
import pystoi
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxstoi.engine import cache, executables, fingerprints
from jaxstoi.engine.gradients import add_gradients
from jaxstoi.metrics import registry
from jaxstoi.metrics.stoi.scorer import Scorer
from jaxstoi.metrics.stoi.stoi import ESTOI, STOI
from tests.conftest import EXAMPLES, ROOT, read_audio

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses XDG_CACHE_HOME")

PAIR_PATHS = [min((EXAMPLES / side).glob("*.flac")) for side in ("clean", "noisy")]
SCRIPT = """
import json, sys, jax, soundfile
events, settings = [], dict(jax.config.values)
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
import jaxstoi
reference, degraded = (soundfile.read(path)[0] for path in sys.argv[1:])
score = float(jaxstoi.stoi(reference, degraded, 16000))
assert jax.config.values == settings
print(json.dumps([score, any("/compile/" in event for event in events)]))
"""


def run_script(cache_home, **variables):
    """Check a new process's score with `cache_home`, and return whether it traced or compiled."""
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT, *PAIR_PATHS],
        env=environment | {"XDG_CACHE_HOME": str(cache_home), **variables},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert (process.returncode, process.stderr) == (0, "")
    score, has_compiled = json.loads(process.stdout)
    assert score == pytest.approx(pystoi.stoi(*map(read_audio, PAIR_PATHS), 16000), abs=1e-6)
    return has_compiled


def test_later_processes_load_the_executable_and_replace_a_corrupt_one(tmp_path):
    with ThreadPoolExecutor(2) as executor:
        assert any(list(executor.map(run_script, [tmp_path] * 2)))
    (entry,) = (tmp_path / "jaxstoi").iterdir()
    assert [path.stat().st_mode & 0o777 for path in (entry.parent, entry)] == [0o700, 0o600]
    assert not run_script(tmp_path)
    content = bytearray(entry.read_bytes())
    content[len(content) // 2] ^= 4
    entry.write_bytes(content)
    assert [run_script(tmp_path), run_script(tmp_path)] == [True, False]


def test_one_variable_turns_the_cache_off(tmp_path):
    assert run_script(tmp_path, JAX_ENABLE_COMPILATION_CACHE="false")
    assert not list(tmp_path.iterdir())


def test_executable_from_the_jax_cache_does_not_break_later_runs(tmp_path):
    variables = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert run_script(tmp_path / "first", **variables)
    assert run_script(tmp_path / "second", **variables)
    run_script(tmp_path / "second")
    assert not run_script(tmp_path / "second")


@pytest.fixture
def cache_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path


def call_new_executable(function, *arguments):
    """Call `function` as a new process would, which has no executable in memory."""
    signature = executables._Signature(
        function,
        (),
        jax.tree.structure(arguments),
        tuple(map(executables._describe_leaf, arguments)),
        is_cpu=jax.default_backend() == "cpu",
        is_x64=False,
    )
    return executables._Executable(signature, jax.devices()[0])(arguments)


@pytest.mark.parametrize("obstacle", ["file", "shared directory", "failing write"])
def test_unusable_cache_directory_is_ignored(cache_home, monkeypatch, obstacle):
    directory = cache_home / "jaxstoi"
    if obstacle == "file":
        directory.touch()
    else:
        directory.mkdir()
        directory.chmod(0o777 if obstacle == "shared directory" else 0o700)
    if obstacle == "failing write":
        monkeypatch.setattr(cache.Path, "replace", mock.Mock(side_effect=PermissionError))
    assert call_new_executable(jax.lax.neg, np.float32(2)) == -2
    assert not list(cache_home.glob("jaxstoi/*"))


def test_an_executable_is_not_stored_if_the_package_has_changed_since_import(
    cache_home, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(fingerprints, "hash_package", lambda: b"upgraded")
        assert call_new_executable(jax.lax.sign, np.full(7, -3, np.int16))[0] == -1
    assert not list(cache_home.glob("jaxstoi/*"))
    call_new_executable(jax.lax.sign, np.full(11, -3, np.int16))
    assert len(list(cache_home.glob("jaxstoi/*"))) == 1


@pytest.mark.parametrize(("mode", "expected"), [(0o755, True), (0o1777, True), (0o777, False)])
def test_directory_is_private_only_if_other_users_cannot_replace_it(tmp_path, mode, expected):
    (tmp_path / "shared/own").mkdir(0o700, parents=True)
    (tmp_path / "shared").chmod(mode)
    assert cache.is_private(tmp_path / "shared/own") == expected


@given(st.binary(min_size=1), st.data())
def test_any_flipped_bit_or_truncation_is_detected(tmp_path_factory, content, data):
    directory = tmp_path_factory.mktemp("cache")
    cache.write_entry(directory, "key", content)
    assert cache.read_entry(directory, "key") == content
    (path,) = directory.iterdir()
    stored = bytearray(path.read_bytes())
    index = data.draw(st.integers(0, len(stored) - 1))
    path.with_name(path.name.replace("key", "other")).write_bytes(stored)
    assert cache.read_entry(directory, "other") is None
    path.write_bytes(stored[:index])
    assert cache.read_entry(directory, "key") is None
    stored[index] ^= 1 << data.draw(st.integers(0, 7))
    path.write_bytes(stored)
    assert cache.read_entry(directory, "key") is None


def test_the_least_recently_used_entries_are_evicted(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 3500)
    (tmp_path / "notes.txt").write_bytes(bytes(5000))
    for age, key in enumerate("cba", 1):
        cache.write_entry(tmp_path, key, bytes(1000))
        os.utime(next(tmp_path.glob(f"{key}-*")), (0, 1000 - age))
    cache.read_entry(tmp_path, "a")
    cache.write_entry(tmp_path, "d", bytes(1000))
    assert [key for key in "abcd" if cache.read_entry(tmp_path, key)] == ["a", "c", "d"]
    assert (tmp_path / "notes.txt").exists()


def test_a_reader_sees_a_complete_entry_while_others_write_it(tmp_path):
    contents = [bytes([value]) * 200_000 for value in range(4)]

    def write_and_read(content):
        cache.write_entry(tmp_path, "key", content)
        return cache.read_entry(tmp_path, "key")

    with ThreadPoolExecutor(4) as executor:
        assert set(executor.map(write_and_read, contents * 25)) <= set(contents)
    assert len(list(tmp_path.iterdir())) == 1


def compute_key(signature):
    return fingerprints.compute_program_key(signature, jax.devices()[0])


def test_measures_have_equal_keys_only_if_they_are_equal():
    scorers = [Scorer((STOI,)), Scorer((ESTOI,)), Scorer((STOI, ESTOI)), Scorer((STOI,), True)]
    measures = [scorer.get_measure() for scorer in scorers]
    measures += [add_gradients(measures[0], (role,)) for role in ("reference", "degraded")]
    measures += [registry.build_measure("si_sdr", {"zero_mean": v}).measure for v in (False, True)]
    measures += [
        registry.build_measure(name, {}).measure for name in ("srmr", "srmr_norm", "mbstoi")
    ]
    assert len(set(map(compute_key, measures))) == len(measures)
    assert compute_key(Scorer.get_measure.__wrapped__(scorers[0])) == compute_key(measures[0])


def test_the_key_depends_on_the_code_the_processor_and_the_settings(monkeypatch):
    keys = [compute_key(0)]
    with jax.default_matmul_precision("bfloat16"):
        keys.append(compute_key(0))
    for target, name, value in [
        (fingerprints, "PACKAGE_DIGEST", b"other"),
        (fingerprints, "describe_processor", lambda: {"flags": "sse2"}),
        (jax, "__version__", "99"),
        (os, "environ", {"XLA_FLAGS": "--xla_cpu_max_isa=AVX"}),
    ]:
        monkeypatch.setattr(target, name, value)
        keys.append(compute_key(0))
    assert len(set(keys)) == len(keys)


@functools.cache
def cached_user_function(x):
    return x


class UserSettings:
    pass


@pytest.mark.parametrize(
    "value",
    [
        lambda x: x,
        functools.wraps(STOI.function)(lambda *arguments: None),
        cached_user_function,
        UserSettings(),
        Scorer((STOI._replace(function=functools.partial(read_audio)),)).get_measure(),
    ],
)
def test_a_program_with_code_from_another_package_has_no_key(value):
    with pytest.raises(pickle.PicklingError, match="depends on the code of"):
        compute_key((value,))
