"""Gather studio and synthetic voices: `python -m train.predictor.voices SOUNDS VOICES`.

SOUNDS is Asterisk's directory of prompts, which Debian's `asterisk-core-sounds-*-g722` packages put
in /usr/share/asterisk/sounds. VOICES gets `train/` and `test/`, each with a directory of FLAC files
for each talker.
"""

import argparse
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

import av
import numpy as np
import soundfile
from huggingface_hub import hf_hub_download
from piper_tts import PiperVoice
from scipy.signal import resample_poly

from train.material import RATE

_PROMPT_SPLITS = {
    "en_US_f_Allison": "train",
    "fr_CA_f_June": "train",
    "es_MX_f_Allison": "test",
    "it_IT_m_Carlo": "test",
    "ru_RU_f_IvrvoiceRU": "test",
}
_PIPER_VOICES = ("en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high")
_SENTENCE_COUNT = 70  # for each of Piper's voices
_NON_SPEECH_PATTERN = re.compile("silence|beep|tone|monkeys|confbridge-(join|leave)$")
_MIN_SAMPLE_COUNT = 2 * RATE


def _read_prompts(directory: Path) -> Iterator[np.ndarray]:
    for path in sorted(directory.rglob("*.g722")):
        if not _NON_SPEECH_PATTERN.search(str(path.relative_to(directory).with_suffix(""))):
            with av.open(str(path), format="g722") as file:
                blocks = [frame.to_ndarray()[0] for frame in file.decode()]
            yield np.concatenate([np.zeros(0), *blocks]) / 2**15


def _synthesize_sentences(name: str, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield sentences from Python's help topics, spoken by the Piper voice `name`."""
    path = f"en/{name.replace('-', '/')}/{name}.onnx"
    files = (hf_hub_download("rhasspy/piper-voices", path + suffix) for suffix in ("", ".json"))
    voice, text = PiperVoice.load(*files), " ".join(" ".join(topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z ,]{50,140}\.", text)))
    for sentence in rng.choice(sentences, _SENTENCE_COUNT, replace=False):
        for chunk in voice.synthesize(str(sentence)):
            yield resample_poly(chunk.audio_float_array, RATE, chunk.sample_rate) * 0.7


def _write_utterances(directory: Path, utterances: Iterable[np.ndarray]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for index, samples in enumerate(u for u in utterances if u.size >= _MIN_SAMPLE_COUNT):
        soundfile.write(directory / f"{index:03}.flac", samples, RATE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sounds", type=Path)
    parser.add_argument("voices", type=Path)
    arguments = parser.parse_args()
    if missing := [name for name in _PROMPT_SPLITS if not (arguments.sounds / name).is_dir()]:
        parser.error(f"{arguments.sounds} lacks the prompts {', '.join(missing)}")
    for name, split in _PROMPT_SPLITS.items():
        _write_utterances(arguments.voices / split / name, _read_prompts(arguments.sounds / name))
    rng = np.random.default_rng(0)
    for name in _PIPER_VOICES:
        _write_utterances(arguments.voices / "train" / name, _synthesize_sentences(name, rng))


if __name__ == "__main__":
    main()
