"""Worker threads and processes: large jobs, crashes, and scripts without a `__main__` guard."""

import errno
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import soundfile

from jaxstoi import score
from jaxstoi.corpus.preprocessing import workers
from jaxstoi.engine import processes
from jaxstoi.engine.threads import thread_map
from tests.conftest import ROOT
from tests.support.oracles import assert_close, compute_expected_score

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses signals and /proc")

# Run at each worker's start: its decoder crashes on a short file, and partway through a long one.
CRASHING_SOUNDFILE = """
import ctypes, os, soundfile
read = soundfile.SoundFile.read
def crash_on_bad_file(self, *arguments, **options):
    if "bad." in os.path.basename(os.readlink(f"/proc/self/fd/{self.name}")):
        ctypes.string_at(0)
    return read(self, *arguments, **options)
soundfile.SoundFile.read = crash_on_bad_file
"""


# Likewise for FFmpeg, which crashes on any file that contains the marker.
CRASHING_FFMPEG = """
import av, ctypes
open_container = av.open
def crash_on_marker(file, *arguments, **options):
    if b"CRASH" in file.read():
        ctypes.string_at(0)
    file.seek(0)
    return open_container(file, *arguments, **options)
av.open = crash_on_marker
"""
# Run with a 1 MiB TMPDIR. It simulates a system without `memfd_create`.
FULL_TMPDIR_SCRIPT = """
import os, numpy
from jaxstoi.engine.processes import run_in_worker
vars(os).pop("memfd_create", None)
print(*(int(ones.sum()) for ones in run_in_worker(map, numpy.ones, [10, 2**20, 10])))
"""


@pytest.fixture
def corpus(write_audio, pairs):
    """Write every kind of recording, in a manifest of over `MAX_IN_PROCESS_RECORDINGS` rows."""
    x, y = pairs[0][1], pairs[1][1]
    write_audio("x.flac", x)
    write_audio("long_x.flac", np.tile(x, 25))
    write_audio("long.flac", np.tile(y, 25))
    write_audio("plain.flac", y)
    write_audio("late.wav", np.pad(y, (800, 0)))
    write_audio("slow.wav", y[::2], 8000)
    write_audio("ears.wav", np.stack([y, (x + y) / 2], 1))
    write_audio("silent.wav", 0 * y)
    names = ["late.wav", "slow.wav", "ears.wav", "silent.wav", "missing.wav"]
    rows = [f"{name},x.flac" for name in names + ["plain.flac"] * workers.MAX_IN_PROCESS_RECORDINGS]
    rows.insert(100, "long.flac,long_x.flac")
    Path("list.csv").write_text("\n".join(["degraded,reference", *rows]))


@pytest.fixture
def idle_workers():
    processes._stop_idle_workers()
    yield processes._idle[os.getpid()]
    processes._stop_idle_workers()


def test_workers_give_the_table_that_one_process_gives(corpus, idle_workers, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(workers, "MAX_IN_PROCESS_RECORDINGS", 1000)
        in_process_table = score("list.csv")
    assert not idle_workers  # a small job starts no worker
    pd.testing.assert_frame_equal(score("list.csv"), in_process_table)
    assert in_process_table.error.notna().sum() == 2
    for worker in idle_workers:
        memory_maps = Path(f"/proc/{worker.pid}/maps").read_text()
        assert ("sndfile" in memory_maps, "jaxlib" in memory_maps, "pandas" in memory_maps) == (
            True,
            False,
            False,
        )
    assert idle_workers


def test_workers_follow_the_working_directory_and_may_be_killed_when_idle(
    corpus, write_audio, monkeypatch
):
    first_scores = score("list.csv").stoi
    for worker in processes._idle[os.getpid()]:
        assert os.getpgid(worker.pid) != os.getpgid(0)  # so Ctrl-C does not reach it
        worker.kill()
        worker.wait()
    write_audio("other/plain.flac", np.zeros(48000))
    monkeypatch.chdir("other")
    table = score(["plain.flac"] * 300, reference="../x.flac", metrics="stoi")
    assert (first_scores.iloc[-1] > 0.5, set(table.stoi)) == (True, {0})


def test_decoder_crash_fails_only_its_row(corpus, idle_workers, monkeypatch, tmp_path):
    expected = score("list.csv")
    processes._stop_idle_workers()
    Path("sitecustomize.py").write_text(CRASHING_SOUNDFILE)
    monkeypatch.syspath_prepend(tmp_path)
    soundfile.write("bad.wav", np.ones(9000) / 2, 16000, "PCM_24")
    Path("long_bad.flac").hardlink_to("long.flac")
    lines = Path("list.csv").read_text().splitlines()
    lines[50], lines[150] = "bad.wav,x.flac", "long_bad.flac,long_x.flac"
    Path("list.csv").write_text("\n".join(lines))
    table = score("list.csv")
    assert table.error[[49, 149]].str.contains("crashed the decoder").all()
    assert table.loc[[49, 149], ["stoi", "ni_stoi"]].isna().all(axis=None)
    pd.testing.assert_frame_equal(table.drop(index=[49, 149]), expected.drop(index=[49, 149]))


def test_ffmpeg_crash_in_a_small_job_fails_only_its_row(
    write_audio, pair, idle_workers, monkeypatch, tmp_path
):
    samples = write_audio("good.ogg", pair[1])
    with soundfile.SoundFile("bad.ogg", "w", 16000, 1) as file:
        file.title = "CRASH"
        file.write(pair[1])
    Path("sitecustomize.py").write_text(CRASHING_FFMPEG)
    monkeypatch.syspath_prepend(tmp_path)
    table = score(["bad.ogg", "good.ogg"])
    assert table.error.tolist() == ["the degraded file crashed the decoder", None]
    assert_close(table.ni_stoi[1], compute_expected_score("ni_stoi", samples, samples))


def test_a_full_tmpdir_does_not_crash_a_worker(tmp_path):
    mount = 'mount -t tmpfs -o size=1m tmpfs "$TMPDIR" && exec "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path)}
    run = functools.partial(subprocess.run, capture_output=True, env=environment, text=True)
    if not shutil.which("unshare") or run([*command, "true"]).returncode:
        pytest.skip("needs a private mount namespace")
    result = run([*command, sys.executable, "-c", FULL_TMPDIR_SCRIPT])
    assert (result.stdout, result.stderr) == (f"10 {2**20} 10\n", "")


def test_error_for_a_tmpdir_without_inodes_names_it(idle_workers, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    failure = Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
    monkeypatch.setattr(tempfile, "TemporaryFile", failure)
    with pytest.raises(OSError, match="TMPDIR") as error:
        list(processes.run_in_worker(map, abs, [1]))
    assert tempfile.gettempdir() in error.value.strerror


def test_a_script_needs_no_main_guard_and_its_workers_end_with_it(corpus):
    Path("script.py").write_text(
        "import os, jaxstoi\n"
        "from jaxstoi.engine.processes import _idle\n"
        "print(len(jaxstoi.score('list.csv', metrics='stoi')))\n"
        "print(*(worker.pid for worker in _idle[os.getpid()]), flush=True)\n"
        "os.kill(os.getpid(), 9)\n"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run([sys.executable, "script.py"], capture_output=True, env=environment)
    row_count, worker_pids = result.stdout.decode().splitlines()
    assert (int(row_count), bool(worker_pids)) == (workers.MAX_IN_PROCESS_RECORDINGS + 6, True)

    def is_running(pid):
        status = Path(f"/proc/{pid}/status")
        return status.exists() and "zombie" not in status.read_text()

    deadline = time.monotonic() + 60
    while any(map(is_running, worker_pids.split())):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_an_exception_in_a_worker_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(processes.run_in_worker(map, divmod, [1, 1], [1, 0]))


def test_a_containers_quota_limits_the_cores(monkeypatch, tmp_path):
    (tmp_path / "cpu.max").write_text("100000 100000\n")
    quota_path, exists, real_open = "/sys/fs/cgroup/cpu.max", os.path.exists, open
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(os.path, "exists", lambda path: path == quota_path or exists(path))
    monkeypatch.setattr(
        "builtins.open",
        lambda f, *a, **k: real_open(tmp_path / "cpu.max" if f == quota_path else f, *a, **k),
    )
    assert processes.count_cores.__wrapped__() == 1


def test_thread_map_has_bounded_read_ahead():
    tasks = iter(range(10**6))
    results = thread_map(abs, tasks, 3)
    next(results)
    assert next(tasks) <= 6


def test_a_failure_stops_the_nested_work_of_other_tasks():
    has_started, tasks = threading.Event(), iter(range(10**6))

    def run_task(should_fail):
        if should_fail:
            has_started.wait()
            raise KeyError
        return list(thread_map(lambda _: has_started.set(), tasks, 2))

    with pytest.raises(KeyError):
        list(thread_map(run_task, [False, True], 2))
    assert next(tasks, None) is not None
