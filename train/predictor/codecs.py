"""Codec round trips, whose output is aligned with the input."""

import io

import av
import numpy as np
import soundfile
from scipy import signal as sig

from jaxstoi.dsp.resample import RATE
from train.predictor.signals import (
    SAMPLE_COUNT,
    Random,
    draw_bernoulli,
    draw_choice,
    draw_log_uniform,
)

# Sampling weights, by format, subtype and sample rate.
_LIBSNDFILE_CODECS = {
    ("WAV", "GSM610", 8000): 4,
    ("WAV", "G721_32", 8000): 1,
    ("WAV", "NMS_ADPCM_16", 8000): 2,
    ("WAV", "ULAW", 8000): 1,
    ("MP3", "MPEG_LAYER_III", 12000): 1.5,
    ("OGG", "VORBIS", 12000): 1,
}
_MAX_DELAY_SECONDS = 0.2


def _transcode_with_libsndfile(
    samples: np.ndarray, file_format: tuple[str, str, int], rng: Random
) -> np.ndarray:
    (container, subtype, rate), file = file_format, io.BytesIO()
    compression_level = None if container == "WAV" else rng.uniform(0.8, 0.99)
    soundfile.write(
        file, samples, rate, subtype, format=container, compression_level=compression_level
    )
    file.seek(0)
    return soundfile.read(file, samples.size, dtype="float32", fill_value=0)[0]


def transcode_with_ffmpeg(
    samples: np.ndarray, rate: int, codec: str, bit_rate: float, **options: str
) -> np.ndarray:
    """Encode `samples` with `codec` at `bit_rate` b/s, decode them, and remove the delay."""
    encoder = av.AudioCodecContext.create(codec, "w")
    encoder.sample_rate, encoder.layout, encoder.bit_rate = rate, "mono", round(bit_rate)
    encoder.format, encoder.options = encoder.codec.audio_formats[0], options
    padding_size = int(_MAX_DELAY_SECONDS * rate)
    padded = np.pad(np.float32(samples), (0, padding_size))
    frame = av.AudioFrame.from_ndarray(padded[None], "flt", "mono")
    frame.sample_rate = rate
    packets = [*encoder.encode(frame), *encoder.encode(None)]

    decoder = av.AudioCodecContext.create(encoder.codec.canonical_name, "r")
    decoder.sample_rate, decoder.layout, decoder.extradata = rate, "mono", encoder.extradata
    resampler = av.AudioResampler("flt", "mono", rate)
    frames = [frame for packet in packets for frame in decoder.decode(packet)]
    blocks = [part.to_ndarray()[0] for frame in frames for part in resampler.resample(frame)]
    decoded = np.concatenate([*blocks, np.zeros(padding_size, np.float32)])[: padded.size]
    delay = np.abs(sig.correlate(decoded, samples, "valid", "fft")).argmax()
    return decoded[delay : delay + samples.size]


def apply_random_codec(signal: np.ndarray, rng: Random) -> np.ndarray:
    """Transcode `signal`, mostly at the lowest bit rates, since only those lower STOI much."""
    codec = draw_choice(rng, {"libopus": 10, "g723_1": 1, "aac": 1, "": 4})
    file_format = draw_choice(rng, _LIBSNDFILE_CODECS)
    rate = {"libopus": 16000, "g723_1": 8000, "aac": 12000, "": file_format[2]}[codec]
    samples = sig.resample_poly(signal, rate, RATE)
    samples *= rng.uniform(0.1, 0.9) / (np.abs(samples).max() + 1e-20)
    if codec == "libopus":
        bit_rate = max(draw_log_uniform(rng, 4000, 14_000), 6000)
        application = "audio" if draw_bernoulli(rng, 0.6) else "voip"
        complexity = str(draw_choice(rng, {2: 1, 5: 1, 10: 2}))
        samples = transcode_with_ffmpeg(
            samples, rate, codec, bit_rate, application=application, compression_level=complexity
        )
    elif codec:
        bit_rate = 6300 if codec == "g723_1" else draw_log_uniform(rng, 6000, 16_000)
        samples = transcode_with_ffmpeg(samples, rate, codec, bit_rate)
    else:
        samples = _transcode_with_libsndfile(samples, file_format, rng)
    return sig.resample_poly(samples, RATE, rate)[:SAMPLE_COUNT]
