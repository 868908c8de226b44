"""Reading manifests, and writing result tables."""

import csv
import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxstoi import score
from jaxstoi.io import export
from tests.support.oracles import assert_close, compute_expected_score

MANIFEST = (
    "degraded,reference,note,snr\nout/a.wav,clean/a.wav,None,-5\nout/b.wav,clean/b.wav,NA,007\n"
)


@pytest.fixture
def expected_scores(write_audio, pairs):
    """Write a corpus into `set/`, and return pystoi's scores."""
    return [
        compute_expected_score(
            "stoi", write_audio(f"set/clean/{name}.wav", x), write_audio(f"set/out/{name}.wav", y)
        )
        for name, x, y in zip("ab", *pairs, strict=False)
    ]


def read_csv_rows(path, delimiter=","):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


@pytest.mark.parametrize(
    "text",
    [
        MANIFEST,
        "\ufeff" + MANIFEST.replace("\n", "\r\n"),
        MANIFEST.replace("\n", "\r"),
        MANIFEST.replace(",", "\t"),
        "sep=;\n" + MANIFEST.replace(",", ";"),
        "Degraded speech, take 2\n\n" + MANIFEST.replace("\n", "\n,,,\n\n"),
        MANIFEST.replace("degraded", "Degraded ").replace("reference", " REFERENCE"),
        MANIFEST.replace("/", "\\").replace(".wav,", ".wav ,"),
        "Speech, degraded\n```\n" + MANIFEST + "```\n",
        MANIFEST.replace(",", ", "),
        MANIFEST.replace("\n", ",,\n"),
        "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in MANIFEST.split()),
    ],
)
def test_manifest_dialects(expected_scores, text):
    Path("set/list.csv").write_bytes(text.encode())
    table = score("set/list.csv")
    assert_close(table.stoi, expected_scores)
    assert table.degraded.tolist() == ["set/out/a.wav", "set/out/b.wav"]
    assert table.iloc[:, -2:].to_dict("list") == {"note": ["None", "NA"], "snr": ["-5", "007"]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"file,score\na,1\n", "no `degraded` column.*its columns are file, score"),
        (b"", "no rows"),
        (b"degraded,x\n", "no rows"),
        (b"degraded,Degraded\na,b\n", "more than one column"),
        (b"degraded,snr\na.wav,1\nb.wav,2,5\n", "line 3.*3 cells"),
        (b'degraded,note\na.wav,"open, and\nb.wav,x\n', "line 2"),
        (b'"degraded","note"\n"a.wav","open\n"b.wav","x"\n', "line 2"),
        (b"degraded;offset;duration\na.wav;1,000;2\n", "row 1.*decimals or thousands"),
        ("degraded\ncafé.wav\n".encode("cp1252"), "UTF-8"),
        (MANIFEST.encode("utf-16"), "UTF-8"),
        (b"degraded,window_start,window_end\na.wav,5,two\n", "row 1"),
    ],
)
def test_ambiguous_manifests_name_the_cause(tmp_path, content, message):
    (tmp_path / "list.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        score(tmp_path / "list.csv")


def test_custom_columns_are_kept_and_empty_paths_are_error_rows(expected_scores):
    Path("set/list.csv").write_text("degraded;reference;seconds\nout/a.wav;;1,5\n;clean/a.wav;2\n")
    table = score("set/list.csv", metrics="ni_stoi")
    assert table.manifest_seconds.tolist() == ["1,5", "2"]
    assert table.seconds[0] == 3
    assert score("set/list.csv").error.tolist() == [
        "no reference file is named",
        "no degraded file is named",
    ]


def test_manifest_with_a_reference_directory(expected_scores):
    Path("set/list.txt").write_text("degraded\nout/a.wav\nout/b.wav\n")
    assert_close(score("set/list.txt", reference="set/clean").stoi, expected_scores)
    Path("set/list.csv").write_text(MANIFEST)
    with pytest.raises(ValueError, match="has a `reference` column"):
        score("set/list.csv", reference="set/clean")


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet"])
def test_a_result_table_is_a_manifest(expected_scores, suffix):
    Path("set/list.csv").write_text(MANIFEST)
    Path("far/away").mkdir(parents=True)
    Path("link").symlink_to("far/away")
    table = score(Path("set/list.csv").resolve(), output=f"link/first.{suffix}")
    read = {
        "csv": pd.read_csv,
        "tsv": pd.read_table,
        "jsonl": lambda path: pd.read_json(path, lines=True),
        "parquet": pd.read_parquet,
    }[suffix]
    written = read(f"link/first.{suffix}")
    assert_close(written.stoi, expected_scores)
    assert written.degraded[0] == "../../set/out/a.wav"
    rescored = score(f"link/first.{suffix}")
    pd.testing.assert_frame_equal(rescored.iloc[:, 2:], table.iloc[:, 2:], check_dtype=False)


def test_json_values_keep_their_types(expected_scores):
    rows = [
        {"degraded": "set/out/a.wav", "id": 2**60 + 1, "odd": 1},
        {"degraded": "set/out/b.wav", "odd": "x"},
    ]
    Path("list.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    score("list.jsonl", output="out.jsonl")
    written = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert [(row["id"], row["odd"]) for row in written] == [(2**60 + 1, 1), (None, "x")]
    score("list.jsonl", output="out.parquet")
    assert pd.read_parquet("out.parquet").odd.tolist() == ["1", "x"]


def test_csv_formulas_are_escaped(write_audio, pair):
    write_audio("=cmd().wav", pair[1])
    Path("list.csv").write_text("degraded,=head,snr\n=cmd().wav,@SUM(1),-5 dB\n")
    score("list.csv", output="out.csv")
    (row,) = read_csv_rows("out.csv")
    assert [row["degraded"], row["'=head"], row["snr"]] == ["./=cmd().wav", "'@SUM(1)", "-5 dB"]
    assert score("out.csv").error.isna().all()


@pytest.mark.parametrize("delimiter", "\t|;,")
@pytest.mark.parametrize("texts", [['"Hello there', 'and bye"'], ['"Hello" she said', "no"]])
def test_unescaped_quotes_do_not_merge_rows(expected_scores, texts, delimiter):
    text = "degraded\ttext\nout/a.wav\t{}\nout/b.wav\t{}\n".format(*texts)
    Path("set/list.txt").write_text(text.replace("\t", delimiter))
    assert score("set/list.txt", output="out.csv").text.tolist() == texts
    assert score("out.csv").text.tolist() == texts


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_long_and_multiline_cells_round_trip(expected_scores, suffix):
    texts = ["first\r=1+1", "word " * 30000 + "end", 'one, two,\t"three"\nfour, five,\tsix\r\n.']
    lines = [json.dumps({"degraded": "set/out/a.wav", "text": text}) for text in texts]
    Path("list.jsonl").write_text("\n".join(lines))
    score("list.jsonl", output=f"out.{suffix}")
    assert pd.read_csv(f"out.{suffix}", sep="\t" if suffix == "tsv" else ",").text.tolist() == texts
    assert score(f"out.{suffix}").text.tolist() == texts


def test_unescaped_quote_does_not_affect_other_rows(expected_scores):
    rows = ['"out/a.wav","x, y"', 'out/b.wav,"Hi" he said', 'a,"he said', 'b,no"']
    Path("set/list.csv").write_text("\n".join(["degraded,text", *rows]))
    assert score("set/list.csv").text.tolist() == ["x, y", '"Hi" he said', '"he said', 'no"']


def test_parallel_formatting_gives_the_same_table(expected_scores, monkeypatch):
    Path("set/list.csv").write_text(MANIFEST)
    score("set/list.csv", output="whole.csv")
    monkeypatch.setattr(export, "_BATCH_ROWS", 1)
    monkeypatch.setattr(export, "count_cores", lambda: 4)
    score("set/list.csv", output="parts.csv")
    assert Path("parts.csv").read_text() == Path("whole.csv").read_text()


def test_an_output_on_another_drive_gets_absolute_paths(expected_scores, monkeypatch):
    def split_drive(path):
        return "D:" if "far" in str(path) else "", path

    monkeypatch.setattr(os.path, "splitdrive", split_drive)
    score("set/out", output="far/out.csv")
    assert read_csv_rows("far/out.csv")[0]["degraded"] == str(Path("set/out/a.wav").resolve())


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_arrays_and_large_integers_round_trip(expected_scores, suffix):
    vector = list(range(2000))
    pd.DataFrame({"degraded": ["set/out/a.wav"], "vector": [vector], "id": [2**60 + 1]}).to_parquet(
        "list.parquet"
    )
    score(["list.parquet", "set/out/b.wav"], output=f"out.{suffix}")
    row = score(f"out.{suffix}").iloc[0]
    assert list(json.loads(row.vector) if suffix == "csv" else row.vector) == vector
    assert int(row.id) == 2**60 + 1


def test_stale_result_columns_are_dropped_or_renamed(write_audio, pair):
    write_audio("x.wav", pair[0])
    write_audio("y.wav", np.roll(pair[1], 800))
    score("y.wav", reference="x.wav", align="always", output="first.csv")
    assert "lag_ms" not in " ".join(score("first.csv", align="never")).replace(
        "suspected_lag_ms", ""
    )
    rescored = score("first.csv", metrics="stoi", align="never")
    assert ("lag_ms" in rescored, "estoi" in rescored, rescored.manifest_lag_ms[0]) == (
        False,
        True,
        50.0,
    )
