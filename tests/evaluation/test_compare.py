"""`compare` on files: the same utterances for all systems, and its printed and written output."""

import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import fast_bss_eval.numpy
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxstoi
from jaxstoi import compare
from jaxstoi.io.audio import decoding
from tests.conftest import read_audio
from tests.support.commands import run_command
from tests.support.oracles import assert_close, compute_expected_score

SYSTEMS = {"noisy": "noisy", "ours": "ours"}


@pytest.fixture
def expected_scores(write_audio, pairs):
    """Write six utterances in clean/, noisy/ and ours/. Return pystoi's scores by system."""
    scores = {name: [] for name in SYSTEMS}
    for index in range(6):
        x, y = (side[index % 3][8000 * (index // 3) :][:30000] for side in pairs)
        clean = write_audio(f"clean/u{index}.wav", x)
        for name, samples in {"noisy": y, "ours": (x + y) / 2}.items():
            scores[name].append(
                compute_expected_score("stoi", clean, write_audio(f"{name}/u{index}.wav", samples))
            )
    return {name: np.array(system_scores) for name, system_scores in scores.items()}


def summarize_stoi(systems=SYSTEMS, **options):
    result = compare(systems, **{"reference": "clean", "metrics": "stoi"} | options)
    return result.summary.set_index("system")


def test_summary_matches_scipy_on_pystoi_scores(expected_scores):
    noisy, enhanced = (row for _, row in summarize_stoi().iterrows())
    test = stats.ttest_rel(expected_scores["ours"], expected_scores["noisy"])
    assert_close(
        [noisy["mean"], enhanced["mean"]],
        [system_scores.mean() for system_scores in expected_scores.values()],
    )
    assert_close(
        enhanced[["gain_low", "gain_high", "p"]], [*test.confidence_interval(), test.pvalue]
    )
    assert_close(
        noisy[["low", "high"]], stats.ttest_1samp(expected_scores["noisy"], 0).confidence_interval()
    )
    assert (enhanced["n"], enhanced["missing"]) == (6, 0)
    assert_close(
        summarize_stoi(baseline="ours")["gain"], [-enhanced["gain"], np.nan], equal_nan=True
    )


def test_each_reference_is_decoded_once(expected_scores, monkeypatch):
    opened_paths, open_audio = [], decoding.open_audio
    monkeypatch.setattr(
        decoding, "open_audio", lambda *a: opened_paths.append(a[0]) or open_audio(*a)
    )
    shutil.copytree("ours", "third")
    compare(["noisy", "ours", "third"], reference="clean", metrics="stoi")
    assert len(opened_paths) == len(set(opened_paths)) == 24


def test_no_system_gains_by_failing(expected_scores, write_audio):
    Path("ours/u0.wav").unlink()
    Path("ours/u1.wav").write_bytes(b"RIFF and then nothing")
    write_audio("ours/u2.wav", np.zeros(30000))
    write_audio("ours/u3.wav", read_audio("ours/u3.wav")[:9000])
    write_audio("ours/stray.wav", read_audio("ours/u4.wav"))
    result = compare(SYSTEMS, reference="clean", metrics="stoi,si_sdr,ni_stoi")
    enhanced = result.summary[result.summary["system"] == "ours"].set_index("metric")
    assert enhanced[["n", "missing"]].to_numpy().tolist() == [[6, 4], [6, 4], [6, 3]]
    assert_close(enhanced.loc["stoi", "mean"], expected_scores["ours"][4:].sum() / 6)
    rows = result.scores[result.scores["system"] == "ours"]
    assert_close(enhanced.loc["si_sdr", "mean"], (rows["si_sdr"].sum() - 400) / 6)
    causes = ["no output", "corrupt", "silent", "covers 30%", "", "", "no reference"]
    assert all(
        cause in error for cause, error in zip(causes, rows["error"].fillna(""), strict=True)
    )
    assert result.worst["utterance"][0] == f"u{expected_scores['noisy'][:4].argmax()}"


def test_invalid_reference_is_excluded_from_intrusive_metrics_for_all_systems(
    expected_scores, write_audio
):
    Path("clean/u0.wav").write_bytes(b"not audio")
    write_audio("clean/u1.wav", np.zeros(30000))
    Path("ours/u1.wav").unlink()
    write_audio("clean/silent_and_without_outputs.wav", np.zeros(30000))
    shutil.copy("clean/u5.wav", "clean/good_but_without_outputs.wav")
    result = compare(SYSTEMS, reference="clean", metrics="stoi,ni_stoi", output="out")
    # NI-STOI needs no reference, so it keeps those utterances.
    counts = result.summary[["n", "missing"]].to_numpy().tolist()
    assert counts == [[5, 1], [8, 2], [5, 1], [8, 3]]
    assert_close(
        result.summary["mean"][::2],
        [system_scores[2:].sum() / 5 for system_scores in expected_scores.values()],
    )
    assert "left out 3 utterances of STOI" in result.notes[0]
    pd.testing.assert_frame_equal(compare("out/scores.csv").summary, result.summary, atol=1e-5)


def test_failed_output_does_not_exclude_its_reference(expected_scores, write_audio):
    for side in ("clean", "noisy"):
        write_audio(f"{side}/u0.wav", np.tile(read_audio(f"{side}/u0.wav")[:, None], 2))
    result = compare(SYSTEMS, reference="clean", metrics="stoi")
    assert "the reference has two channels" in result.scores["error"][6]
    assert result.summary[["n", "missing"]].to_numpy().tolist() == [[6, 0], [6, 1]]


def test_result_tables_and_manifests_give_the_same_summary_as_directories(
    expected_scores, write_audio
):
    Path("ours/u0.wav").unlink()
    write_audio("ours/u1.wav", np.zeros(30000))
    expected = summarize_stoi()
    tables = {
        n: jaxstoi.score(n, reference="clean", metrics="stoi", output=f"{n}.csv") for n in SYSTEMS
    }
    combined_table = pd.concat([table.assign(system=name) for name, table in tables.items()])
    combined_table[["system", "degraded", "reference"]].to_csv("list.csv", index=False)
    combined_table[["system", "degraded"]].rename(columns=str.title).to_csv("bare.csv", sep=";")
    Path("far").mkdir()
    Path("far/ours.csv").write_text(Path("ours.csv").read_text().replace("clean/", "/data/wav/"))
    assert expected["missing"].tolist() == [0, 2]
    for systems in ("list.csv", "bare.csv", ["noisy.csv", "ours"]):
        pd.testing.assert_frame_equal(summarize_stoi(systems), expected, atol=1e-5)
    for directory in ("clean", *SYSTEMS):
        shutil.rmtree(directory)
    for systems in (
        tables,
        combined_table,
        ["noisy.csv", "ours.csv"],
        ["noisy.csv", "far/ours.csv"],
    ):
        pd.testing.assert_frame_equal(
            compare(systems).summary.set_index("system"), expected, atol=1e-5
        )


def test_one_reference_at_several_snrs(expected_scores):
    for name, suffix in {"noisy": "", "ours": "_enhanced"}.items():
        for index in range(6):
            Path(name, f"snr{index // 3}").mkdir(exist_ok=True)
            shutil.copy(
                f"{name}/u{index % 3}.wav", f"{name}/snr{index // 3}/u{index % 3}{suffix}.wav"
            )
        for path in Path(name).glob("*.wav"):
            path.unlink()
    for index in range(3, 6):
        Path(f"clean/u{index}.wav").unlink()
    Path("ours/snr1/u2_enhanced.wav").unlink()
    enhanced = summarize_stoi(by="folder").loc["ours"]
    assert enhanced[["folder", "n", "missing"]].to_numpy().tolist() == [
        ["all", 6, 1],
        ["snr0", 3, 0],
        ["snr1", 3, 1],
    ]
    assert_close(
        enhanced["mean"][1:],
        [expected_scores["ours"][:3].mean(), expected_scores["ours"][:2].sum() / 3],
    )


def test_system_without_outputs_for_one_snr(expected_scores):
    files = [("noisy", "low", 0), ("noisy", "low", 1), ("noisy", "high", 0), ("noisy", "high", 1)]
    rows = [
        {
            "system": name,
            "degraded": f"{name}/{snr}/u{n}.wav",
            "reference": f"clean/u{n}.wav",
            "stoi": 0.5,
        }
        for name, snr, n in [*files, ("ours", "high", 0), ("ours", "high", 1)]
    ]
    summary = compare(pd.DataFrame(rows)).summary
    assert summary[["n", "missing", "mean"]].to_numpy().tolist() == [[4, 0, 0.5], [4, 2, 0.25]]


@pytest.mark.parametrize("kept_span", [slice(25000), slice(4000, None)])
def test_missing_part_of_an_output_counts_as_silence(expected_scores, write_audio, kept_span):
    complete_output, silenced = read_audio("ours/u0.wav"), np.zeros(30000)
    silenced[kept_span] = write_audio("ours/u0.wav", complete_output[kept_span])
    result = compare(SYSTEMS, reference="clean", metrics="stoi")
    assert_close(
        result.scores["stoi"][6],
        compute_expected_score("stoi", read_audio("clean/u0.wav"), silenced),
    )


def test_tables_of_windows(expected_scores, write_audio):
    for side in ("clean", *SYSTEMS):
        write_audio(f"{side}/u0.wav", np.tile(read_audio(f"{side}/u0.wav"), 2))
    options = {"reference": "clean", "metrics": "stoi"}
    longer_windows = jaxstoi.score("ours", window=2, **options).iloc[:2]
    Path("ours/u0.wav").write_bytes(b"broken")
    tables = {name: jaxstoi.score(name, window=1, **options) for name in SYSTEMS}
    assert compare(tables).summary[["n", "missing"]].to_numpy().tolist() == [[8, 0], [8, 3]]
    with pytest.raises(ValueError, match="other windows"):
        compare({"a": tables["noisy"], "b": longer_windows})


def test_tables_with_different_references_are_detected(expected_scores):
    tables = {n: jaxstoi.score("ours", reference=n, metrics="stoi") for n in ("clean", "noisy")}
    with pytest.raises(ValueError, match="other references"):
        compare(tables)
    shutil.rmtree("noisy")
    assert "other references" in compare(tables).notes[0]


def test_conditions_from_a_table(expected_scores):
    Path("about.csv").write_text(
        "Utterance;SNR\n" + "".join(f"u{n}.wav;{('10', '-5', '2,5')[n % 3]}\n" for n in range(6))
    )
    noisy = summarize_stoi(by="snr", conditions="about.csv").loc["noisy"]
    assert noisy["snr"].tolist() == ["all", "-5", "2,5", "10"]
    assert_close(noisy["mean"][1:], expected_scores["noisy"].reshape(2, 3).mean(0)[[1, 2, 0]])
    scores = compare(SYSTEMS, reference="clean", metrics="stoi", conditions="about.csv").scores
    conditions = pd.DataFrame(
        {"utterance": [f"u{n}" for n in range(6)], "snr": 7, "talker": range(6)}
    )
    assert compare(scores, conditions=conditions, by="snr").summary["snr"].tolist()[-1] == 7


def test_without_references(expected_scores):
    Path("ours/u0.wav").unlink()
    enhanced = summarize_stoi(reference=None, metrics="ni_stoi").loc["ours"]
    scores = [
        compute_expected_score("ni_stoi", *[read_audio(f"ours/u{n}.wav")] * 2) for n in range(1, 6)
    ]
    assert_close(enhanced[["n", "missing", "mean"]], [6, 1, sum(scores) / 6])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("noisy -r clean", "two or more systems"),
        ("a=noisy a=ours -r clean", "a name of its own"),
        ("noisy ours -r clean --baseline theirs", "choose from noisy, ours"),
        ("noisy ours -r clean --by snr", "no column 'snr'"),
        ("noisy ours -r clean --pair-by (", "regular expression"),
        ("noisy ours -r clean --pair-by u", "more than one reference matches"),
        ("noisy twice -r clean", "more than one output for u0"),
        ("noisy nowhere -r clean", "no such file or directory"),
        ("noisy ours -m stoi", "needs a reference"),
        ("noisy ours -r clean -o noisy/u0.wav", "is a directory"),
    ],
)
def test_invalid_arguments_exit_with_status_2(expected_scores, arguments, cause):
    shutil.copytree("ours", "twice")
    shutil.copy("twice/u0.wav", "twice/u0.flac")
    result = run_command("compare", *arguments.split())
    assert result.exit_code == 2
    assert cause in result.stderr


MARKUP_NAME = r"[red]β=a_b&c|$x$%\input{y}<i>"


def test_output_files_escape_system_names(expected_scores):
    systems = {"=1+1": "noisy", MARKUP_NAME: "ours"}
    compare(systems, reference="clean", metrics="stoi", output="out")
    assert pd.read_csv("out/summary.csv")["system"].tolist() == ["'=1+1", MARKUP_NAME]
    assert read_audio(Path("out", pd.read_csv("out/worst.csv")["degraded"][0])).size == 30000
    assert Path("out/gains.png").read_bytes().startswith(b"\x89PNG")
    cells = re.split(r"(?<!\\)\|", Path("out/table.md").read_text().splitlines()[3])
    assert re.sub(r"\\(.)", r"\1", cells[1]).strip() == MARKUP_NAME
    assert cells[2].startswith(f" **{expected_scores['ours'].mean():.3f}**")
    assert MARKUP_NAME in run_command("compare", "out/scores.csv").stdout
    if not shutil.which("pdflatex"):
        pytest.skip("compiling the table needs pdflatex")
    document = r"\documentclass{article}\usepackage{booktabs}"
    document += r"\begin{document}\input{out/table}\end{document}"
    subprocess.run(["pdflatex", "-halt-on-error", document], check=True, capture_output=True)


def test_nothing_is_replaced_and_a_run_resumes(expected_scores, monkeypatch):
    command = ["compare", "noisy", "new=ours", "-r", "clean", "-m", "stoi", "-o", "out"]
    Path("ours/u0.wav").rename("ours/.later.wav")
    assert "1 utterance: u0 (there is no output)" in run_command(*command).stdout
    assert "--overwrite" in run_command(*command).stderr
    Path("ours/.later.wav").rename("ours/u0.wav")
    assert "--overwrite" in run_command("compare", "out/scores.csv", "-o", "out", "--resume").stderr
    assert "missing" not in run_command(*command, "--resume").stdout
    assert run_command(*command, "--overwrite").exit_code == 0
    summary, journal = Path("out/summary.csv").read_text(), Path("out/scores.csv.journal")
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:6]))
    for path in Path("out").glob("*[!l]"):
        path.unlink()
    assert "--resume" in run_command(*command).stderr
    opened_paths, open_audio = [], decoding.open_audio
    monkeypatch.setattr(
        decoding, "open_audio", lambda *a: opened_paths.append(a[0]) or open_audio(*a)
    )
    assert run_command(*command, "--resume").exit_code == 0
    assert sum("clean" not in path for path in opened_paths) == 7
    assert Path("out/summary.csv").read_text() == summary


def test_two_hosts(expected_scores):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = f"-m jaxstoi compare noisy ours -r clean -m stoi -o out --coordinator {address}"
    host_command = [sys.executable, *command.split(), "--num-processes", "2", "--process-id"]
    hosts = [subprocess.Popen([*host_command, process_id]) for process_id in "01"]
    assert [host.wait(120) for host in hosts] == [0, 0]
    assert_close(
        pd.read_csv("out/summary.csv")["mean"],
        [system_scores.mean() for system_scores in expected_scores.values()],
    )
    recording_indices = re.findall(
        r"^\[(\d+)", Path("out/scores.csv.journal.1").read_text(), re.MULTILINE
    )
    assert sorted(map(int, recording_indices)) == [2, 3, 6, 7, 10, 11]


def test_real_enhancers_against_the_peers(data):
    pesq = pytest.importorskip("pesq").pesq
    directory, metrics = data / "enhanced", ["stoi", "estoi", "si_sdr", "pesq"]
    systems = [directory / name for name in ("noisy", "cmgan", "dbaiat", "mpsenet")]
    result = compare(systems, reference=directory / "clean", metrics=metrics)
    assert result.summary["missing"][::4].tolist() == [0, 0, 25, 25]
    for row in result.scores.dropna(subset="degraded").itertuples():
        x, y = read_audio(row.reference), read_audio(row.degraded)
        expected = [
            compute_expected_score("stoi", x, y),
            compute_expected_score("estoi", x, y),
            pesq(16000, x, y, "wb"),
        ]
        assert_close([row.stoi, row.estoi, row.pesq], expected)
        assert_close(row.si_sdr, fast_bss_eval.numpy.si_sdr(x[None], y[None])[0], 1e-3)
