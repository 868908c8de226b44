"""Whisper's encoder and `whisper_similarity` beside transformers, on clips of 1 to 6 s."""

import functools
from unittest import mock

import jax
import numpy as np

import jaxstoi
from benchmarks import material
from benchmarks.markdown import print_header, print_row
from benchmarks.timing import Job, Run, get_peer_worker, measure_paired_speeds, time_call
from jaxstoi.metrics.whisper import spectrogram
from jaxstoi.metrics.whisper.encoder import HOP, MAX_SAMPLE_COUNT

_PADDED, _SHORTENED = "transformers' own call, padded to 30 s", "transformers, shortened"
_PAIRS = "transformers, shortened, four layers on each pair"


def _build_peer_run(call: str, name: str, pairs: list[np.ndarray]) -> Run:
    import torch
    import transformers

    encoder = transformers.WhisperModel.from_pretrained(name).encoder
    extractor = transformers.WhisperFeatureExtractor(encoder.config.num_mel_bins)
    positions, layers = encoder.embed_positions.weight, encoder.layers

    @torch.inference_mode()
    def encode_clips(
        clips: np.ndarray, sample_count: int, layer_count: int | None = None
    ) -> np.ndarray:
        frame_count = sample_count // HOP
        encoder.config.max_source_positions, encoder.layers = frame_count, layers[:layer_count]
        encoder.embed_positions = torch.nn.Embedding.from_pretrained(positions[:frame_count])
        # Zeros follow the clip, as in the padded call.
        padded_length = min(sample_count + HOP, MAX_SAMPLE_COUNT)
        mels = extractor(
            clips, sampling_rate=material.RATE, max_length=padded_length, return_tensors="pt"
        )
        outputs = encoder(mels.input_features[..., : 2 * sample_count // HOP])
        return outputs.last_hidden_state[0].numpy()

    return {
        _PADDED: lambda: np.vstack([encode_clips(y, MAX_SAMPLE_COUNT) for _, y in pairs]),
        _SHORTENED: lambda: np.vstack([encode_clips(y, y.size) for _, y in pairs]),
        _PAIRS: lambda: np.vstack([encode_clips(pair, pair.shape[1], 4) for pair in pairs]),
    }[call]


def _compute_errors_on_shared_mels(name: str, clip: np.ndarray) -> dict[str, float]:
    """Return each library's maximum error against float64, on the same log-mels of `clip`."""
    import torch
    import transformers

    jax_encoder = jaxstoi.WhisperEncoder.load(name)
    torch_model = transformers.WhisperModel.from_pretrained(name)
    is_valid = np.ones(2 * clip.size // HOP, bool)
    mels = np.asarray(spectrogram.compute_log_mels(clip, is_valid, jax_encoder.mel_count))
    encoder, frame_count = torch_model.encoder, clip.size // HOP
    encoder.config.max_source_positions = frame_count
    positions = encoder.embed_positions.weight[:frame_count]
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(positions)
    with torch.no_grad():
        inputs = torch.tensor(mels.T[None])
        float32_features = encoder(inputs).last_hidden_state[0].numpy()
        expected = encoder.double()(inputs.double()).last_hidden_state[0].numpy()
    with mock.patch.object(spectrogram, "compute_log_mels", return_value=mels):
        features_by_library = {
            "jaxstoi": jax.jit(lambda model: model(clip))(jax_encoder),
            "transformers": float32_features,
        }
    return {
        library: np.abs(np.asarray(values) - expected).max()
        for library, values in features_by_library.items()
    }


def main() -> None:
    parser = material.create_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", default="openai/whisper-base")
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    # An empty XDG_CACHE_HOME would also hide the downloaded model.
    jax.config.update("jax_enable_compilation_cache", False)
    speech = material.load_clean_speech(arguments.speech)
    sample_counts = HOP * np.linspace(50, 300, 12).astype(int)  # from 1 to 6 s
    pairs = [
        np.float32(material.make_pair(speech, 6, rng))[:, :sample_count]
        for sample_count in sample_counts
    ]
    encoder, (x, y) = jaxstoi.WhisperEncoder.load(arguments.model), zip(*pairs, strict=True)
    encode_clip = functools.partial(jax.jit(jaxstoi.WhisperEncoder.__call__), encoder)
    score_options = {
        "sample_rate": material.RATE,
        "metrics": "whisper_similarity",
        "model": encoder,
    }
    encoder_call, score_call = "WhisperEncoder under jit", "jaxstoi.score"
    runs = {
        encoder_call: lambda: np.vstack([*map(encode_clip, y)]),
        score_call: lambda: jaxstoi.score(y, reference=x, **score_options)["whisper_similarity"],
    }
    peer_calls = {_PADDED: encoder_call, _SHORTENED: encoder_call, _PAIRS: score_call}
    for call in peer_calls:
        runs[call] = get_peer_worker().build_run(_build_peer_run, call, arguments.model, pairs)
    first_seconds, results = {}, {}
    for call, run in runs.items():
        first_seconds[call], results[call] = time_call(run)
    print(f"{material.describe_machine()}; {jax.devices()[0].device_kind}\n")
    print_header(["Call", "Peer"], ["x real time", "The peer's", "x the peer", "First call"])
    for peer_call, call in peer_calls.items():
        jobs = (Job(runs[key], sample_counts.sum() / material.RATE) for key in (call, peer_call))
        cells = measure_paired_speeds(*jobs, arguments.rounds).format_cells(1)
        print_row(call, peer_call, *cells, f"{first_seconds[call]:.1f} s")
    errors = results[encoder_call] - results[_SHORTENED]
    relative = np.linalg.norm(errors) / np.linalg.norm(results[_SHORTENED])
    print(f"\nThe features differ by {np.abs(errors).max():.0e} at most; by norm, {relative:.0e}.")
    for library, error in _compute_errors_on_shared_mels(arguments.model, y[-1]).items():
        print(f"On the same log-mels, {library} in float32 is at most {error:.0e} off.")


if __name__ == "__main__":
    main()
