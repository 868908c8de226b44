"""Locates and reads a Whisper model in the format in which Hugging Face publishes it."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors

from jaxstoi.io.weights import StrPath

_CONFIG, _WEIGHTS, _SHARD_INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_FLOAT_DTYPES = ("F64", "F32", "F16", "BF16")
_PICKLE_MESSAGE = (
    "Pickled checkpoints, such as pytorch_model.bin or a .pt file, can run code and are not "
    "loaded: convert them to safetensors with transformers"
)
_QUANTIZED_MESSAGE = "{} is quantized ({}): use a checkpoint in float32, float16 or bfloat16"
_SIZE_PATTERN = re.compile(r"(whisper-)?((tiny|base|small|medium|large)[\w.-]*)")
_ENCODER_NAME_PATTERN = re.compile(r"(model\.)?encoder\.(.+)")


def _download_file(repository: str, name: str) -> Path | None:
    """Return the cached file `name` of a model on the Hub, or None if the model has none."""
    try:
        import huggingface_hub
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"to download {repository}, install jaxstoi with its extra `whisper`"
        ) from error
    try:
        return Path(huggingface_hub.hf_hub_download(repository, name))
    except huggingface_hub.errors.RemoteEntryNotFoundError:
        return None
    except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
        cache_entry = huggingface_hub.try_to_load_from_cache(repository, name)
        if cache_entry is not None:  # without a network, the cache records that there is none
            return None
        raise FileNotFoundError(
            f"{repository} is not a directory, and the download failed ({type(error).__name__}). "
            f"With network access, run `hf download {repository} {_CONFIG} {_WEIGHTS} "
            "--local-dir DIRECTORY`, and then pass that directory as the model"
        ) from error


def _find_file(location: str, name: str) -> Path | None:
    """Return the file `name` of the model at `location`, or None if it has none."""
    if not Path(location).is_dir():
        return _download_file(location, name)
    return path if (path := Path(location, name)).is_file() else None


def _require_file(location: str, name: str) -> Path:
    """Return the file `name` of the model at `location`, or raise a ValueError."""
    if (path := _find_file(location, name)) is None:
        raise ValueError(f"{location} is missing the file {name}")
    return path


@contextlib.contextmanager
def _annotate_read_errors(path: Path) -> Iterator[None]:
    """Convert the errors of a corrupt file into a ValueError that names `path`."""
    try:
        yield
    except (ValueError, TypeError, LookupError, safetensors.SafetensorError) as error:
        raise ValueError(f"{path} is corrupt or truncated: {error}") from error


def _find_weight_files(location: str) -> list[Path]:
    """Return the safetensors files at `location` that hold the encoder's tensors."""
    if path := _find_file(location, _WEIGHTS):
        return [path]
    if not (path := _find_file(location, _SHARD_INDEX)):
        raise ValueError(f"{location} has no {_WEIGHTS} or {_SHARD_INDEX}. {_PICKLE_MESSAGE}")
    with _annotate_read_errors(path):
        weight_map = json.loads(path.read_bytes())["weight_map"]
        shard_names = {
            weight_map[name] for name in filter(_ENCODER_NAME_PATTERN.fullmatch, weight_map)
        }
    return [_require_file(location, name) for name in sorted(shard_names)]


def resolve_source(source: StrPath) -> str:
    """Return `source` as a directory's absolute path, or as a model's full name on the Hub."""
    if Path(source).is_dir():
        return str(Path(source).resolve())
    if Path(source).suffix in (".bin", ".pt", ".pth", ".ckpt") and Path(source).is_file():
        raise ValueError(f"{source} is not a model's directory. {_PICKLE_MESSAGE}")
    if isinstance(source, str) and (size := _SIZE_PATTERN.fullmatch(source)):
        return f"openai/whisper-{size[2]}"
    if isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        return source
    raise FileNotFoundError(
        f"{source} is not a directory, a Whisper size such as 'small', or a name on the Hub such "
        "as 'openai/whisper-small'"
    )


def read_encoder(source: StrPath) -> tuple[dict[str, np.ndarray], int, int]:
    """Return the float32 arrays, layer count and head count of the encoder at `source`."""
    location = resolve_source(source)
    if Path(location).is_dir():
        _find_weight_files(location)  # a directory of pickles may have no config.json either
    config_path = _require_file(location, _CONFIG)
    with _annotate_read_errors(config_path):
        config = dict(json.loads(config_path.read_bytes()))
    if (model_type := config.get("model_type")) != "whisper":
        raise ValueError(f"{source} is not a Whisper model: its model_type is {model_type!r}")
    if config.get("quantization_config"):
        raise ValueError(_QUANTIZED_MESSAGE.format(source, f"{_CONFIG} has a quantization_config"))
    arrays = {}
    for path in _find_weight_files(location):
        with _annotate_read_errors(path):
            tensors = safetensors.safe_open(path, framework="numpy")
        with tensors:
            for match in filter(None, map(_ENCODER_NAME_PATTERN.fullmatch, tensors.keys())):
                if (dtype := tensors.get_slice(match[0]).get_dtype()) not in _FLOAT_DTYPES:
                    cause = f"{match[0]} has dtype {dtype}"
                    raise ValueError(_QUANTIZED_MESSAGE.format(source, cause))
                arrays[match[2]] = tensors.get_tensor(match[0]).astype(np.float32)
    return arrays, config["encoder_layers"], config["encoder_attention_heads"]
