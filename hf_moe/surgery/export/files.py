"""The files of an export other than its weights. They are the base's own, unless training changed what they say."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import CHAT_TEMPLATE_FILE, CONFIG_NAME, GENERATION_CONFIG_NAME

from hf_moe.prepare.quantization import without_quantization
from hf_moe.prepare.quantization.config import MODELOPT
from hf_moe.prepare.quantization.toolkits.settings import MODELOPT_FILE, modelopt_file
from hf_moe.storage.loading import Name, find_file, load_tokenizer
from hf_moe.surgery.runtimes import save_tokenizer, widen_tokenizer_config


class ConfigFile:
    """The config.json of a model, edited as JSON, so that every setting that is not edited stays as it is written.

    ModelOpt keeps a copy of its settings in a file of its own, or their only one. That is edited along with it.
    """

    def __init__(self, name: Name, revision: str | None) -> None:
        self._original = Path(str(find_file(name, CONFIG_NAME, revision))).read_bytes()
        self._settings = json.loads(self._original)
        self._text = self._settings.get("text_config") or self._settings
        self._modelopt_file = find_file(name, MODELOPT_FILE, revision)
        self._modelopt: dict[str, Any] | None = None

    def set_head(self, model: PreTrainedModel) -> None:
        """Describe the head of `model`, which the base does not have."""
        self._settings["architectures"] = [type(model).__name__]
        self._settings["id2label"] = {str(label_id): label for label_id, label in model.config.id2label.items()}
        self._settings["label2id"] = model.config.label2id
        self._settings.pop("num_labels", None)
        if model.config.problem_type:
            self._settings["problem_type"] = model.config.problem_type
        self._text["pad_token_id"] = model.config.get_text_config().pad_token_id

    def override(self, settings: dict[str, Any], aliases: dict[str, str]) -> None:
        """Change `settings` of the language model, also under any older names by which the file knows them."""
        self._text.update(settings)
        self._text.update({old: settings[new] for old, new in aliases.items() if old in self._text and new in settings})
        if rope := settings.get("rope_parameters"):
            older = {"rope_scaling": rope, "rope_theta": rope.get("rope_theta")}
            self._text.update({name: value for name, value in older.items() if name in self._text})

    def set_vocabulary(self, size: int) -> None:
        self._replace("vocab_size", size)

    def untie(self) -> None:
        self._settings["tie_word_embeddings"] = self._text["tie_word_embeddings"] = False

    def set_dtype(self, dtype: torch.dtype) -> None:
        self._replace("torch_dtype", name := str(dtype).removeprefix("torch."))
        self._replace("dtype", name)
        if not {"dtype", "torch_dtype"} & self._settings.keys():
            self._settings["dtype"] = name

    def set_quantization(self, quantization: dict[str, Any] | None) -> None:
        holders = [settings for settings in (self._settings, self._text) if settings.get("quantization_config")]
        if quantization and quantization["quant_method"] == MODELOPT:
            original = json.loads(Path(self._modelopt_file).read_bytes()) if self._modelopt_file else None
            self._modelopt = modelopt_file(quantization, original)
            if not holders and "config_groups" not in quantization:  # These are the file's own settings.
                return
        if quantization == next((settings["quantization_config"] for settings in holders), None):
            return
        for settings in (self._settings, self._text):
            for name in settings.keys() - without_quantization(settings).keys() | settings.keys() & {"expert_dtype"}:
                del settings[name]
        if quantization is not None:
            self._settings["quantization_config"] = quantization
            if "expert_dtype" in quantization:  # where Transformers 5.17 reads it
                self._text["expert_dtype"] = quantization["expert_dtype"]

    def write(self, folder: Path) -> None:
        is_edited = self._settings != json.loads(self._original)
        text = (json.dumps(self._settings, indent=2) + "\n").encode() if is_edited else self._original
        (folder / CONFIG_NAME).write_bytes(text)
        if self._modelopt is not None:
            (folder / MODELOPT_FILE).write_text(json.dumps(self._modelopt, indent=4) + "\n")

    def _replace(self, name: str, value: Any) -> None:
        """Give the setting `name` this value, wherever the file has it: at the top, or for one of the towers."""
        towers = [tower for key, tower in self._settings.items() if key.endswith("_config") and isinstance(tower, dict)]
        for settings in (self._settings, self._text) if name == "vocab_size" else (self._settings, *towers):
            if name in settings:
                settings[name] = value


def write_trained_files(
    adapter: Name, revision: str | None, base: Name, base_revision: str | None, folder: Path
) -> None:
    """Write the tokenizer, chat template and generation settings of `adapter`, where they are not those of its base."""
    tokenizer = load_tokenizer(adapter, revision)
    if tokenizer is not None and not _same_tokenizer(tokenizer, load_tokenizer(base, base_revision)):
        save_tokenizer(tokenizer, folder)
        widen_tokenizer_config(tokenizer, folder)
    elif tokenizer is None and (template := find_file(adapter, CHAT_TEMPLATE_FILE, revision)):
        shutil.copyfile(template, folder / CHAT_TEMPLATE_FILE)

    # The model may have learnt a new token to end its turn.
    trained, original = (
        find_file(*at)
        for at in ((adapter, GENERATION_CONFIG_NAME, revision), (base, GENERATION_CONFIG_NAME, base_revision))
    )
    if trained and (not original or _generation_settings(trained) != _generation_settings(original)):
        shutil.copyfile(trained, folder / GENERATION_CONFIG_NAME)


def _same_tokenizer(first: PreTrainedTokenizerBase, second: PreTrainedTokenizerBase | None) -> bool:
    def described(tokenizer: Any) -> tuple[Any, ...]:
        backend = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else tokenizer.get_vocab()
        if tokenizer.is_fast:  # These two record the last call, not the tokenizer.
            del backend["padding"], backend["truncation"]
        return backend, tokenizer.special_tokens_map, tokenizer.chat_template

    return second is not None and described(first) == described(second)


def _generation_settings(file: str) -> dict[str, Any]:
    settings = GenerationConfig.from_pretrained(Path(file).parent).to_dict()
    return {name: value for name, value in settings.items() if name != "transformers_version" and name[0] != "_"}
