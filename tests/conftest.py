import contextlib
import os
from pathlib import Path

import hypothesis
import jax
import numpy as np
import pytest
import soundfile

import jaxstoi
from jaxstoi.cli.startup import raise_gc_threshold
from jaxstoi.dsp.platforms import for_cpu
from jaxstoi.dsp.synthetic import generate_syllables
from jaxstoi.engine import devices
from tests.support import random_whisper

# Inherited by the tests' subprocesses: they share the cores, so none may busy-wait.
os.environ.setdefault("OMP_NUM_THREADS", "1")
raise_gc_threshold()

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
DATA = ROOT.parent / "shared" / "data"

jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile(
    "quick", max_examples=20, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


def read_audio(path):
    return soundfile.read(path)[0]


@contextlib.contextmanager
def record_compilations():
    """Yield a list to which the name of each compiled program is appended."""
    names = []

    def record_event(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield names
    jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.fixture(scope="session", autouse=True)
def isolated_caches(tmp_path_factory, worker_id):
    """Create empty caches for all workers, their subprocesses and the notebooks' kernels.

    The package's cache is in XDG_CACHE_HOME. JAX's cache holds the programs that tests `jit`.
    """
    base = tmp_path_factory.getbasetemp()
    directory = (base if worker_id == "master" else base.parent) / "cache" / "jax"
    directory.mkdir(0o700, parents=True, exist_ok=True)
    jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(directory.parent))
        patch.setenv("JAX_COMPILATION_CACHE_DIR", str(directory))
        patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        yield directory


@pytest.fixture(scope="session")
def data():
    """The directory of real recordings and expected values, which may not be redistributed."""
    if not DATA.is_dir():
        pytest.skip("needs the real recordings in ../shared/data")
    return DATA


@pytest.fixture(scope="session")
def pairs():
    """Three synthetic (clean, noisy) pairs of 3 s at 16 kHz, as arrays of shape (3, 48000)."""
    clean, noisy = (
        np.stack(
            [read_audio(path)[:48000] for path in sorted((EXAMPLES / directory).glob("*.flac"))]
        )
        for directory in ("clean", "noisy")
    )
    clean.flags.writeable = noisy.flags.writeable = False
    return clean, noisy


@pytest.fixture(scope="session")
def pair(pairs):
    """The pair at 0 dB."""
    return pairs[0][1], pairs[1][1]


@pytest.fixture(scope="session")
def long_pair():
    """40 s of synthetic speech that does not repeat, and the same in white noise at 10 dB."""
    rng = np.random.default_rng(0)
    clean = generate_syllables(40, rng)
    clean *= 0.03 / clean.std()
    noisy = clean + rng.normal(0, 0.01, clean.size)
    clean.flags.writeable = noisy.flags.writeable = False
    return clean, noisy


@pytest.fixture(scope="module")
def small_whisper(tmp_path_factory):
    """Replace the default encoder, which is a large download, with one of random weights."""
    encoder = jaxstoi.WhisperEncoder.load(
        random_whisper.save_model(tmp_path_factory.mktemp("whisper"))
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jaxstoi.WhisperEncoder, "default", lambda: encoder)
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def as_accelerator(monkeypatch):
    """Use the layout of an accelerator with little memory, on any device."""
    layout = devices.build_accelerator_layout(tuple(jax.local_devices()[:1]), memory=6e8)
    monkeypatch.setattr(devices, "get_local_layout", lambda: layout)
    monkeypatch.setattr(devices, "is_on_cpu", lambda: False)
    with for_cpu(False):  # this also separates the cached traces from the CPU's
        yield


@pytest.fixture
def write_audio(tmp_path, monkeypatch):
    """Change to an empty directory, and return a function that writes and decodes a file."""
    monkeypatch.chdir(tmp_path)

    def write_audio(name, samples, rate=16000, **options):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(name, samples, rate, **options)
        return read_audio(name)

    return write_audio
