"""Regenerate the synthetic clips in examples/. Needs `pip install piper-tts huggingface_hub`."""

from pathlib import Path

import numpy as np
import soundfile
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig
from scipy import signal

from jaxstoi.degradations import ideal_binary_mask

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
RATE = 16_000
CLIPS = {  # name: sentence, and signal-to-noise ratio in dB
    "ferry": ("The morning ferry waits until the fog lifts off the harbour.", 10),
    "garden": ("She planted beans and yellow squash behind the old garage.", 0),
    "station": ("Please leave both parcels at the station before six o'clock.", -10),
}


def write_enhanced_clips() -> None:
    """Write the output of an oracle enhancer, which unlike a real one has the clean speech."""
    (EXAMPLES_DIRECTORY / "enhanced").mkdir(exist_ok=True)
    for name, (_, snr_db) in CLIPS.items():
        file_name = f"synthetic_{name}.flac"
        clean, noisy = (
            soundfile.read(EXAMPLES_DIRECTORY / directory / file_name)[0]
            for directory in ("clean", "noisy")
        )
        masked = ideal_binary_mask(clean, noisy - clean, RATE, snr_db, rc_db=-5)
        soundfile.write(EXAMPLES_DIRECTORY / "enhanced" / file_name, masked, RATE, "PCM_16")


def main() -> None:
    model, config = (hf_hub_download("rhasspy/piper-voices", f) for f in (VOICE, f"{VOICE}.json"))
    voice = PiperVoice.load(model, config)
    deterministic_config = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    rng = np.random.default_rng(0)
    for name, (sentence, snr_db) in CLIPS.items():
        speech = np.concatenate(
            [c.audio_float_array for c in voice.synthesize(sentence, deterministic_config)]
        )
        clean = np.pad(signal.resample_poly(speech, RATE, voice.config.sample_rate), RATE // 5)
        clean *= 10 ** (-26 / 20) / clean.std()
        # Random phases turn the sentence into stationary noise with the same spectrum.
        magnitudes = np.abs(np.fft.rfft(clean))
        noise = np.fft.irfft(
            magnitudes * np.exp(2j * np.pi * rng.random(magnitudes.size)), clean.size
        )
        for directory, samples in (
            ("clean", clean),
            ("noisy", clean + noise * 10 ** (-snr_db / 20)),
        ):
            (EXAMPLES_DIRECTORY / directory).mkdir(exist_ok=True)
            soundfile.write(
                EXAMPLES_DIRECTORY / directory / f"synthetic_{name}.flac", samples, RATE, "PCM_16"
            )
    write_enhanced_clips()


if __name__ == "__main__":
    main()
