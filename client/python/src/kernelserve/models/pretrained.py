"""Finds a model that transformers saved, in a folder or on the Hugging Face hub."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kernelserve._errors import InvalidArgument
from kernelserve._files import entries, reading
from kernelserve.models.config import Config

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")


class _Weights(Mapping[str, object]):
    """Reads a tensor each time that it is asked for, so the host never holds the whole model."""

    def __init__(self, folder: Path) -> None:
        paths = [folder / name for name in _WEIGHTS if (folder / name).exists()]
        if not paths:
            raise InvalidArgument(f"{str(folder)!r} has neither {' nor '.join(_WEIGHTS)}")
        self._readers = dict(entries(paths[0]))

    def __getitem__(self, name: str) -> object:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def _read_json(path: Path) -> dict[str, Any]:
    with reading(repr(str(path))):
        fields = json.loads(path.read_bytes())
        if not isinstance(fields, dict):
            raise ValueError("it holds no JSON object")
    return fields


def _download(name: str, revision: str | None) -> Path:
    with reading(f"{name!r}, which is not a folder, from the Hugging Face hub"):
        from huggingface_hub import snapshot_download

        def fetch(*patterns: str) -> Path:
            return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns)))

        folder = fetch("config.json", "generation_config.json")
    Config.of(_read_json(folder / "config.json"))  # An unsupported model costs no long download.
    with reading(f"the weights of {name!r} from the Hugging Face hub"):
        return fetch(*_WEIGHTS, "model-*.safetensors")


def find(
    source: str | os.PathLike[str], revision: str | None
) -> tuple[dict[str, Any], Mapping[str, object]]:
    """The configuration, with the ids that end generation, and the weights by name."""
    folder = Path(source).expanduser()
    if isinstance(source, str) and not folder.exists() and source[:1].isalnum():
        folder = _download(source, revision)
    if folder.is_file():
        raise InvalidArgument(f"{str(folder)!r} is a file; give the folder that has config.json")
    config = _read_json(folder / "config.json")
    if (generation := folder / "generation_config.json").exists():
        ends = _read_json(generation).get("eos_token_id")
        config |= {} if ends is None else {"eos_token_id": ends}
    return config, _Weights(folder)
