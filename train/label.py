"""Label the model-labelled test with Whisper: `python -m train.label DATA WORK`.

A row's label is the number of words in Whisper's transcript of the clean utterance that are also,
in order, in that of the degraded one. Needs torch, transformers and jiwer. Transcripts are cached
in the directory WORK, so a stopped run resumes.
"""

import argparse
import functools
import json
import multiprocessing
from pathlib import Path
from typing import Any

import jiwer
import pandas as pd
import torch
import transformers
from scipy import signal as sig

from train import stimuli
from train.material import RATE, Material

_RECOGNIZER = "openai/whisper-base"
_BATCH_SIZE, _MAX_TOKEN_COUNT, _MIN_WORD_COUNT = 20, 36, 3

_load_material = functools.cache(Material.load)


@functools.cache
def _load_recognizer() -> tuple[Any, Any]:
    torch.set_num_threads(1)  # there is a process for each core
    transformers.logging.set_verbosity_error()
    model = transformers.WhisperForConditionalGeneration.from_pretrained(
        _RECOGNIZER, dtype=torch.bfloat16
    )
    return transformers.WhisperProcessor.from_pretrained(_RECOGNIZER), model


def _transcribe_rows(data: Path, rows: pd.DataFrame) -> dict[str, str]:
    """Return the normalised greedy transcript of each of `rows`, by its index."""
    processor, model = _load_recognizer()
    signals = [
        sig.resample_poly(
            stimuli.render_stimulus(row, _load_material(data, row.split))[1], RATE, row.rate
        )
        for row in rows.itertuples()
    ]
    features = processor(signals, sampling_rate=RATE, return_tensors="pt").input_features
    with torch.inference_mode():
        # One at a time, the encoder's activations stay in cache.
        states = torch.cat([model.model.encoder(f[None].bfloat16())[0] for f in features])
        tokens = model.generate(
            encoder_outputs=transformers.modeling_outputs.BaseModelOutput(states),
            language="en",
            task="transcribe",
            max_new_tokens=_MAX_TOKEN_COUNT,
            force_unique_generate_call=True,
        )
    texts = processor.batch_decode(tokens, skip_special_tokens=True)
    return dict(zip(rows.index, map(processor.tokenizer.normalize, texts), strict=True))


def _make_cache_keys(rows: pd.DataFrame) -> list[str]:
    """Return a key for each of `rows`, made of all that its audio depends on."""
    return [
        f"{row.path} {row.start} {row.rate} {'clean' if row.system == 'clean' else row.seed}"
        for row in rows.itertuples()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with speech/ and noise/")
    parser.add_argument("work", type=Path, help="a directory for the transcripts")
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("-o", "--output", type=Path, default=stimuli.LABELS_PATH)
    arguments = parser.parse_args()
    materials = {split: Material.load(arguments.data, split) for split in ("train", "test")}
    rows = stimuli.design_conditions(materials, arguments.count)
    clean_rows = rows.assign(system="clean", rate=RATE)

    arguments.work.mkdir(parents=True, exist_ok=True)
    transcripts: dict[str, str] = {}
    with (arguments.work / "transcripts.jsonl").open("a+", buffering=1) as cache_file:
        cache_file.seek(0)
        for line in cache_file:
            transcripts |= json.loads(line)
        pending = pd.concat(
            [table.set_axis(_make_cache_keys(table)) for table in (clean_rows, rows)]
        )
        pending = pending[~pending.index.duplicated() & ~pending.index.isin(transcripts)]
        batches = [
            pending[start : start + _BATCH_SIZE] for start in range(0, len(pending), _BATCH_SIZE)
        ]
        with multiprocessing.get_context("spawn").Pool() as pool:
            for texts in pool.imap(functools.partial(_transcribe_rows, arguments.data), batches):
                cache_file.write(json.dumps(texts) + "\n")
                transcripts |= texts
                print(f"{len(transcripts):,} transcripts", flush=True)

    clean_texts, degraded_texts = (
        [transcripts[key] for key in _make_cache_keys(table)] for table in (clean_rows, rows)
    )
    rows["n_correct"] = [
        jiwer.process_words(a, b).hits if a.strip() else 0
        for a, b in zip(clean_texts, degraded_texts, strict=True)
    ]
    rows["n_trials"] = [len(text.split()) for text in clean_texts]
    rows[rows["n_trials"] >= _MIN_WORD_COUNT].to_csv(arguments.output, index=False)


if __name__ == "__main__":
    main()
