"""The card of a saved model: gathering its facts, and putting it beside the weights."""

import dataclasses
import hashlib
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist
from huggingface_hub import ModelCard
from huggingface_hub.utils import httpx
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.tokenization_auto import get_tokenizer_config
from transformers.utils import ADAPTER_CONFIG_NAME, has_file

from hf_moe.compat.classifiers import AddedClassifier
from hf_moe.config import MoEConfig
from hf_moe.prepare.lora.base_identity import is_hub_id
from hf_moe.prepare.sites import base_model_of
from hf_moe.reports.measure import load_on_own_text, sizes_of
from hf_moe.storage.card import CARD, PLOT, Card, described_weights, render_card
from hf_moe.storage.folders import TOKENIZER_FILES, WEIGHT_FILES, files_matching


def write_card(
    model: PreTrainedModel,
    folder: str | os.PathLike[str],
    *,
    dataset: str | None = None,
    note: str | None = None,
    stock_class: str | None = None,
) -> None:
    """Write the card of `model` into the folder where it is saved, unless that holds a card by somebody else."""
    folder = Path(folder)
    if (text := read_card(folder)) is not None and described_weights(text) is None:
        return
    card = describe(model, folder, dataset)
    card = dataclasses.replace(card, note=note, stock_class=stock_class or card.stock_class)
    (folder / PLOT).unlink(missing_ok=True)
    for name, content in render_card(card).items():
        (folder / name).write_bytes(content)


def read_card(folder: Path) -> str | None:
    """Return the text of the card in `folder`, or None if it has none."""
    path = folder / CARD
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else None


def describe(model: Any, folder: Path, dataset: str | None = None, tags: Sequence[str] = ()) -> Card:
    """Gather the facts of `model`, saved in `folder`. Its results are what `LoadBalancingCallback` left on it.

    It may be converted or stock, and on the meta device. If `folder` holds an adapter, it is that adapter's base.
    """
    model, adapter = base_model_of(model), (folder / ADAPTER_CONFIG_NAME).is_file()
    converted = hasattr(model, "moe_config")
    base = getattr(model.config, "base_model_name_or_path", None) if converted and not adapter else model.name_or_path
    base = base if base and Path(base).resolve() != folder.resolve() else None
    load, load_source = _load(model, measure=converted and not adapter)
    needs_hf_moe = converted or _quantized_by_hf_moe(model.config) or isinstance(model, AddedClassifier)
    has_tokenizer = any(files_matching(folder, TOKENIZER_FILES))
    return Card(
        name=folder.name if folder.is_absolute() else folder.as_posix(),
        weights=digest_of_weights(folder),
        sizes=sizes_of(model),
        task=_task(model),
        settings=_settings(model.moe_config) if converted else {},
        converted=converted,
        adapter=adapter,
        stock_class=None if needs_hf_moe else type(model).__name__,
        has_tokenizer=has_tokenizer,
        chats=_chats(folder) or (not has_tokenizer and is_hub_id(base) and _chats(base)),
        tags=list(dict.fromkeys([*(model.model_tags or ()), "moe", *tags])),
        base_model=base if is_hub_id(base) else None,
        license=_license(base) if base else {},
        # A path would tell readers nothing but the layout of somebody's disk.
        dataset=dataset and (dataset if is_hub_id(dataset) else Path(dataset).resolve().name),
        dataset_on_hub=is_hub_id(dataset),
        history=getattr(model, "log_history", None) or (),
        load=load,
        load_source=load_source,
    )


def digest_of_weights(folder: Path) -> str:
    """Return the digest by which a card knows whether the weights beside it are still those that it describes."""
    digest = hashlib.sha256()
    for path in files_matching(folder, WEIGHT_FILES):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:12]


def _settings(config: MoEConfig) -> dict[str, object]:
    """Return the settings that differ from the defaults, other than the sizes, which the card states anyway."""
    usual = MoEConfig().to_dict() | {"num_experts": config.num_experts, "top_k": config.top_k}
    return {name: value for name, value in config.to_dict().items() if value != usual[name]}


def _quantized_by_hf_moe(config: PreTrainedConfig) -> bool:
    return dict(getattr(config, "quantization_config", None) or {}).get("quant_method") == "hf_moe"


def _chats(name: Any) -> bool:
    """Return whether the tokenizer in a folder or on the Hub has a chat template."""
    try:
        return has_file(name, "chat_template.jinja") or bool(get_tokenizer_config(name).get("chat_template"))
    except (OSError, ValueError, httpx.HTTPError):
        return False  # plain text suits every model


def _task(model: PreTrainedModel) -> str:
    if model.can_generate():
        return "image-text-to-text" if "ForConditionalGeneration" in type(model).__name__ else "text-generation"
    return "feature-extraction" if model.base_model is model else "text-classification"


def _load(model: PreTrainedModel, measure: bool) -> tuple[np.ndarray | None, str]:
    """Return the experts' load, as recorded in training or else as measured now, and the text that it comes from."""
    if (recorded := getattr(model, "expert_load", None)) is not None:
        return np.array(recorded), "the last logged steps of training"
    # One rank writes the card, and a sharded model cannot run on one rank.
    if measure and model.can_generate() and not dist.is_initialized():
        return load_on_own_text(model), "a few hundred tokens of text that the model wrote itself"
    return None, ""


def _license(base: str) -> dict[str, str]:
    """Return the licence in the base model's own card, on the Hub or in its folder."""
    if not is_hub_id(base) and not Path(base, CARD).is_file():
        return {}
    try:
        metadata = ModelCard.load(base if is_hub_id(base) else Path(base, CARD), ignore_metadata_errors=True).data
    except (OSError, ValueError, httpx.HTTPError) as error:
        warnings.warn(f"The card has no licence: that of {base} could not be read ({error}).", stacklevel=1)
        return {}
    link = metadata.get("license_link")
    if link and "://" not in link:  # It names a file that lies with the base model.
        link = f"https://huggingface.co/{base}/blob/main/{link}" if is_hub_id(base) else None
    found = {"license": metadata.get("license"), "license_name": metadata.get("license_name"), "license_link": link}
    return {key: value for key, value in found.items() if value} if found["license"] else {}
