"""Protection of results: existing outputs, killed processes, full disks and several hosts."""

import contextlib
import json
import os
import random
import re
import resource
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import soundfile

import jaxstoi
from jaxstoi import score
from jaxstoi.corpus import distributed
from jaxstoi.io import export
from jaxstoi.io.atomic import lock_output
from tests.support.commands import run_command
from tests.support.oracles import assert_close, compute_expected_score

COMMAND = [sys.executable, "-m", "jaxstoi", "score", "list.csv", "-o", "out.csv"]
ROW_COUNT = 3000


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory, pairs):
    """A directory with a manifest of 3,000 rows, some invalid, and its complete result table."""
    with contextlib.chdir(directory := tmp_path_factory.mktemp("corpus")):
        for index in range(30):
            noisy = pairs[1][index % 3][8000 : 17000 + 100 * index]
            soundfile.write(f"{index}.flac", noisy, 16000)
        Path("list.csv").write_text(
            "degraded,id\n" + "".join(f"{n % 31}.flac,{n}\n" for n in range(ROW_COUNT))
        )
        score("list.csv", output="uninterrupted.csv")
    return directory


@pytest.fixture
def expected_csv(uninterrupted_run, monkeypatch):
    """Change to the directory `uninterrupted_run`, and return the text of its result table."""
    monkeypatch.chdir(uninterrupted_run)
    for path in Path().glob("out.csv*"):
        path.unlink()
    return Path("uninterrupted.csv").read_text()


def read_journal_indices(pattern="out.csv.journal*"):
    """Return the recording indices with scores in complete lines of the journals `pattern`."""
    lines = [line for file in Path().glob(pattern) for line in file.read_text().splitlines()]
    return [json.loads(line)[0] for line in lines if re.search(r'""]],\d+]$', line)]


def wait_for_rows(row_count, process, pattern="out.csv.journal*"):
    deadline = time.monotonic() + 120
    while len(read_journal_indices(pattern)) < row_count:
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.005)


def assert_complete(expected_csv):
    assert Path("out.csv").read_text() == expected_csv
    # Each valid recording was scored exactly once.
    assert sorted(read_journal_indices()) == [n for n in range(ROW_COUNT) if n % 31 != 30]


def test_rows_added_by_a_resumed_run_are_not_discarded(write_audio, pair, monkeypatch):
    write_audio("a.wav", pair[1])
    score(["a.wav", "b.wav"], metrics="ni_stoi", output="out.csv")
    Path("out.csv").unlink()
    write_audio("b.wav", pair[1])
    with monkeypatch.context() as patch:
        patch.setattr(export, "write_table", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            score(["a.wav", "b.wav"], output="out.csv", resume=True)
    with pytest.raises(FileExistsError, match="in no table yet"):
        score(["a.wav", "b.wav"], metrics="ni_stoi", output="out.csv")


def test_resume_after_kills_at_random_times(expected_csv):
    rng = random.Random(0)
    for _ in range(3):
        with subprocess.Popen([*COMMAND, "--resume"]) as process:
            wait_for_rows(len(read_journal_indices()) + rng.randrange(1, 400), process)
            process.kill()
    assert 0 < len(read_journal_indices()) < ROW_COUNT
    assert not Path("out.csv").exists()
    with pytest.raises(FileExistsError, match="`resume=True`"):
        score("list.csv", output="out.csv")
    for _ in range(2):
        score("list.csv", output="out.csv", resume=True)
        assert_complete(expected_csv)


@pytest.mark.parametrize("kept_bytes", [0, 30, 5000])
def test_resume_from_a_truncated_journal(expected_csv, kept_bytes):
    Path("out.csv.journal").write_bytes(Path("uninterrupted.csv.journal").read_bytes()[:kept_bytes])
    score("list.csv", output="out.csv", resume=True)
    assert_complete(expected_csv)


def test_a_full_disk(expected_csv, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")  # the command's default cache is limited too
    script = "import resource; resource.setrlimit({}, (20000, 20000))"
    script += "; from jaxstoi.__main__ import main; main()"
    command = [sys.executable, "-B", "-c", script.format(resource.RLIMIT_FSIZE), *COMMAND[3:]]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert re.fullmatch(f"Error: no space in {Path.cwd()} .*--resume\n", result.stderr)
    assert len(read_journal_indices()) > 100
    score("list.csv", output="out.csv", resume=True)
    assert_complete(expected_csv)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"full_scale_db_spl": 90}, "full_scale_db_spl was 100"),
        ({"degraded": "b.wav"}, "inputs"),
        ({"window": 2}, "window"),
    ],
)
def test_resume_rejects_changed_settings(write_audio, pair, change, message):
    write_audio("a.wav", pair[1])
    score("a.wav", output="out.csv")
    with pytest.raises(ValueError, match=message):
        score(**{"degraded": "a.wav", "output": "out.csv", "resume": True, **change})


def test_an_output_is_never_silently_replaced(write_audio, pair):
    write_audio("a.wav", pair[1])
    score("a.wav", output="out.csv")
    table = Path("out.csv").read_text()
    for name in ("out.csv", "mine.csv"):
        Path(name).write_text("my notes")
        for resume in (False, True):
            with pytest.raises(FileExistsError, match="`overwrite=True`"):
                score("a.wav", output=name, resume=resume)
        assert Path(name).read_text() == "my notes"
    score("a.wav", output="mine.csv", overwrite=True)
    Path("out.csv").unlink()
    score("a.wav", output="out.csv")
    assert Path("mine.csv").read_text() == Path("out.csv").read_text() == table


def test_a_version_1_journal_is_read(write_audio):
    """The journal's row differs from this file's score, which proves that it was read."""
    write_audio("a.wav", [0.0] * 8000)
    score("a.wav", output="new.csv")
    inputs = json.loads(Path("new.csv.journal").read_text().splitlines()[0])["inputs"]
    Path("old.csv.journal").write_text(
        '{"jaxstoi_journal": 1, "recordings": 1, "metrics": ["ni_stoi"], '
        '"model": "442b6d4f4f547969", '
        '"full_scale_db_spl": 100.0, "key": null, "channel": null, "align": "auto", '
        '"window": null, '
        f'"inputs": "{inputs}"}}\n[0,[[0.875,NaN,NaN,3.0,2.5,1,NaN,NaN,""]]]\n'
    )
    table = score("a.wav", output="old.csv", resume=True)
    assert_close(
        table[["ni_stoi", "seconds", "speech_seconds", "channel"]], [[0.875, 3, 2.5, 1]], 0
    )


def test_resume_scores_changed_files_and_failed_rows_again(write_audio, pairs):
    x, y = write_audio("x.wav", pairs[0][0]), pairs[1][0]
    names = ["kept.wav", "changed.wav", "new.wav"]
    write_audio("kept.wav", y)
    write_audio("changed.wav", y)
    assert score(names, reference="x.wav", output="out.csv").error.notna().sum() == 1
    original_stat = Path("changed.wav").stat()
    new_signals = write_audio("changed.wav", (x + y) / 2), write_audio("new.wav", x)
    # Restore the modification time, as `cp -p` does.
    os.utime("changed.wav", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    table = score(names, reference="x.wav", output="out.csv", resume=True)
    assert_close(
        table.stoi, [compute_expected_score("stoi", x, signal) for signal in (y, *new_signals)]
    )
    assert_close(score("out.csv", metrics="ni_stoi").stoi, table.stoi)
    assert sorted(read_journal_indices()) == [0, 1, 1, 2]


def test_resumed_run_keeps_its_align_setting(write_audio, pair):
    x, y = write_audio("x.wav", pair[0]), write_audio("y.wav", np.roll(pair[1], 512))
    arguments = {"degraded": "y.wav", "reference": "x.wav", "metrics": "stoi"}
    score(**arguments, output="never.csv", align="never")
    header = json.loads(Path("never.csv.journal").read_text().splitlines()[0])
    Path("a.csv.journal").write_text(json.dumps(header) + "\n")
    assert_close(
        score(**arguments, output="a.csv", resume=True).stoi, compute_expected_score("stoi", x, y)
    )


def test_finished_journal_without_its_table_is_not_discarded(write_audio, pair, monkeypatch):
    write_audio("a.wav", pair[1])
    with monkeypatch.context() as patch:
        patch.delattr(Path, "replace")
        with pytest.raises(AttributeError):
            score("a.wav", output="out.csv")
    with pytest.raises(FileExistsError, match="`resume=True`"):
        score("a.wav", output="out.csv")
    score("a.wav", output="out.csv", resume=True)
    assert read_journal_indices() == [0]


def test_an_output_that_appears_during_the_run_is_not_replaced(write_audio, pair):
    def generate_items():
        yield pair[1]
        Path("out.csv").write_text("my notes")

    with pytest.raises(FileExistsError, match="`overwrite=True`"):
        score(generate_items(), sample_rate=16000, metrics="ni_stoi", output="out.csv")
    assert Path("out.csv").read_text() == "my notes"


def test_overwriting_keeps_a_link_and_a_private_mode(write_audio, pair):
    write_audio("a.wav", pair[1])
    Path("real.csv").touch(0o600)
    Path("link.csv").symlink_to("real.csv")
    score("a.wav", output="link.csv", overwrite=True)
    assert (Path("link.csv").is_symlink(), "a.wav" in Path("real.csv").read_text()) == (True, True)
    assert [Path(n).stat().st_mode & 0o777 for n in ("real.csv", "link.csv.journal")] == [0o600] * 2


@pytest.mark.parametrize("command", ["score a.wav", "train list.csv", "fit-model a.wav"])
def test_concurrent_run_on_the_same_output_is_rejected(write_audio, pair, command):
    write_audio("a.wav", pair[1])
    Path("list.csv").write_text("degraded,score\na.wav,1\n")
    with lock_output(Path("out.csv")):
        result = run_command(*command.split(), "-o", "out.csv", "--overwrite")
    assert (result.exit_code, "another run is writing out.csv" in result.stderr) == (2, True)
    assert sorted(path.name for path in Path().iterdir()) == ["a.wav", "list.csv"]


def start_hosts(*flags):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [*COMMAND, *flags, "--coordinator", address, "--num-processes", "2"]
    return [subprocess.Popen([*command, "--process-id", str(n)]) for n in range(2)]


SLURM_VARIABLES = {
    "SLURM_JOB_ID": str(os.getpid()),
    "SLURM_NTASKS": "2",
    "SLURM_STEP_NODELIST": "localhost",
}


@pytest.mark.parametrize("launcher", ["mpirun", "srun"])
def test_launchers_on_loopback_with_avintell(write_audio, pairs, launcher):
    for index, pair in enumerate(zip(*pairs, strict=True)):
        write_audio(f"x/{index}.wav", pair[0])
        write_audio(f"y/{index}.wav", pair[1])
    jaxstoi.AVIntell.default().save("model")
    command = [
        *COMMAND[:4],
        "y",
        "-r",
        "x",
        "-m",
        "avintell",
        "--model",
        "model",
        "-o",
        "out.csv",
        "--distributed",
    ]
    if launcher == "srun":
        environment = os.environ | SLURM_VARIABLES | {"SLURM_STEP_TASKS_PER_NODE": "2"}
        task_variables = ({"SLURM_PROCID": n, "SLURM_LOCALID": n} for n in "01")
        hosts = [
            subprocess.Popen(command, env=environment | variables) for variables in task_variables
        ]
    elif shutil.which("mpirun"):
        loopback_flags = (
            "--mca oob_tcp_if_include lo --mca btl self --allow-run-as-root --oversubscribe"
        )
        hosts = [
            subprocess.Popen(
                ["mpirun", *loopback_flags.split(), "--bind-to", "none", "-n", "2", *command]
            )
        ]
    else:
        pytest.skip("needs Open MPI's mpirun")
    assert {host.wait(200) for host in hosts} == {0}
    assert read_journal_indices("out.csv.journal.1") == [1]
    assert_close(pd.read_csv("out.csv").avintell, jaxstoi.avintell(*pairs, 16000))


@pytest.mark.parametrize(
    ("variables", "host", "devices"),
    [
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x4)"}, "gpu07", None),
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x2)", "SLURM_LOCALID": "1"}, "gpu07", [1, 3]),
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x2)", "SLURM_GPUS_PER_TASK": "4"}, "gpu07", None),
        (
            {
                "SLURM_STEP_TASKS_PER_NODE": "1,3",
                "SLURM_NODEID": "1",
                "SLURM_LOCALID": "2",
                "CUDA_VISIBLE_DEVICES": "5",
            },
            "gpu07",
            [0],
        ),
        (
            {
                f"OMPI_COMM_WORLD_{n}": v
                for n, v in {"SIZE": "4", "RANK": "3", "LOCAL_SIZE": "4", "LOCAL_RANK": "3"}.items()
            },
            "127.0.0.1",
            [3],
        ),
    ],
)
def test_process_rank_is_read_from_environment_variables(monkeypatch, variables, host, devices):
    default_variables = {
        "SLURM_NTASKS": "4",
        "SLURM_PROCID": "3",
        "SLURM_STEP_NODELIST": "gpu[07-09,12],cpu1",
    }
    monkeypatch.setattr(
        os, "environ", default_variables | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"} | variables
    )
    process_rank = distributed.detect_rank()
    assert (process_rank.size, process_rank.rank, process_rank.get_device_ids()) == (4, 3, devices)
    assert process_rank.coordinator.partition(":")[0] == host


def test_two_hosts_one_killed_and_the_job_resumed(expected_csv):
    hosts = start_hosts()
    try:
        wait_for_rows(50, hosts[1], "out.csv.journal.1")
        listening = [
            c for c in psutil.Process(hosts[0].pid).net_connections() if c.status == "LISTEN"
        ]
        assert {c.laddr.ip.removeprefix("::ffff:") for c in listening} == {"127.0.0.1"}
        hosts[1].kill()
        assert hosts[0].wait(120) != 0
        assert not Path("out.csv").exists()
        row_count_before_resume = len(read_journal_indices("out.csv.journal.1"))
        hosts += start_hosts("--resume")
        assert [host.wait(120) for host in hosts[2:]] == [1, 1]  # the manifest has bad rows
    finally:
        for host in hosts:
            host.kill()
            host.wait()
    assert row_count_before_resume < len(read_journal_indices("out.csv.journal.1"))
    assert_complete(expected_csv)
