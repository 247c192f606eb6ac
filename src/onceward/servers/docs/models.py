"""Finds an embedding model, in a folder or on Hugging Face, and runs it with fastembed."""

import contextlib
import hashlib
import json
import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from onceward.servers.docs.vectors import Vector

DEFAULT = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
FALLBACK = "Xenova/all-MiniLM-L6-v2"
_WEIGHTS = ["onnx/model_quantized.onnx", "onnx/model.onnx", "model_optimized.onnx", "model.onnx"]
_SETTINGS = ["config.json", "tokenizer*.json", "special_tokens_map.json", "1_Pooling/config.json"]
_CHINESE = "数据库连接失败请检查网络设置"


def candidates(choice: str | None) -> list[str]:
    """The models to try, in order. One that the user chose is never replaced by another."""
    for needed in ["pypdf"] if choice == "none" else ["pypdf", "fastembed"]:
        if not find_spec(needed):
            raise ModuleNotFoundError(name=needed)
    if choice is None:
        return [DEFAULT, FALLBACK]
    if choice == "none":
        return []
    if choice and (folder := Path(os.path.expanduser(choice))).is_dir():  # noqa: PTH111
        if not (_weights_in(folder, _WEIGHTS) and (folder / "tokenizer.json").is_file()):
            raise ValueError(f"the model folder {choice!r} needs model.onnx and tokenizer.json")
        return [str(folder.resolve())]
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", choice):
        raise ValueError(f"the model {choice!r} is not a folder, a name like {FALLBACK}, or none")
    return [choice]


class Model:
    def __init__(self, name: str) -> None:
        """Downloads it if need be. Raises whatever the network or the files cause."""
        from fastembed import TextEmbedding

        known = {entry["model"].lower(): entry for entry in TextEmbedding.list_supported_models()}
        entry = known.get(name.lower())
        if entry:
            extras = entry["additional_files"]
            folder, weights = _fetch(entry["sources"]["hf"], [entry["model_file"]], extras)
        elif Path(name).is_absolute():
            folder, weights = Path(name), _weights_in(Path(name), _WEIGHTS) or _WEIGHTS[-1]
        else:
            folder, weights = _fetch(name, _WEIGHTS, [])
        digest = hashlib.sha256()
        for part in (weights, "tokenizer.json"):
            with (folder / part).open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        self.name, self.identity = name, f"{name}@{digest.hexdigest()[:16]}"
        if not entry and self.identity.lower() not in known:
            _describe(self.identity, folder, weights)
        self._model = TextEmbedding(
            name if entry else self.identity,
            cache_dir=str(folder),
            specific_model_path=str(folder),
            threads=max(1, min(4, (os.cpu_count() or 1) // 2)),
        )
        self.size = len(self.embed_query("size"))
        self.reads_chinese = _reads_chinese(folder)

    def embed_query(self, text: str) -> Vector:
        return _unit(*self._model.query_embed(text))

    def embed_passage(self, text: str) -> Vector:
        # Alone, because a quantized model's vector depends on the rest of the batch.
        return _unit(*self._model.passage_embed([text]))


def _unit(vector: Any) -> Vector:
    return np.asarray(vector / (np.linalg.norm(vector) or 1), "<f4")


def _weights_in(folder: Path, choices: list[str]) -> str | None:
    return next((name for name in choices if (folder / name).is_file()), None)


def _fetch(repository: str, choices: list[str], extras: list[str]) -> tuple[Path, str]:
    """fastembed would download into the temporary folder, and take 12 s to give up."""
    from huggingface_hub import model_info, snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils.tqdm import disable_progress_bars

    cached = try_to_load_from_cache(repository, "tokenizer.json")
    if isinstance(cached, str):
        folder = Path(cached).parent
        whole = all((folder / name).exists() for name in [*extras, "tokenizer_config.json"])
        if whole and (weights := _weights_in(folder, choices)):
            return folder, weights
    disable_progress_bars()
    offered = [file.rfilename for file in model_info(repository, timeout=10).siblings or []]
    weights = next((name for name in choices if name in offered), None)
    if not weights:
        raise ValueError("it has no ONNX weights")
    # The weights come last, so that a cache that has them has the rest.
    for wanted in ([*_SETTINGS, *extras], [weights]):
        folder = Path(snapshot_download(repository, allow_patterns=wanted))
    return folder, weights


def _describe(name: str, folder: Path, weights: str) -> None:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    pooling = PoolingType.MEAN
    with contextlib.suppress(FileNotFoundError):
        if json.loads((folder / _SETTINGS[-1]).read_bytes()).get("pooling_mode_cls_token"):
            pooling = PoolingType.CLS
    TextEmbedding.add_custom_model(name, pooling, True, ModelSource(hf=name), 0, weights)


def _reads_chinese(folder: Path) -> bool:
    """An English vocabulary loses most Chinese characters, or spells them out in bytes."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    ids = tokenizer.encode(_CHINESE, add_special_tokens=False).ids
    return len(ids) <= len(_CHINESE) + 1 and set(_CHINESE) <= set(tokenizer.decode(ids))
