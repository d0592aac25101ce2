"""Reading the parts of a saved model, in a folder or on the Hub, with errors that say what to do.

The `options` of these functions are those of `from_pretrained`. Each takes the ones that it needs.
"""

import copy
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError, safe_open
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file

from hf_moe.compat.saving import MISSING_FILE_IS_NONE
from hf_moe.prepare.quantization import published_format
from hf_moe.prepare.quantization.config import stated_quantization
from hf_moe.prepare.quantization.toolkits.settings import with_modelopt_file
from hf_moe.reports.figures import LogHistory
from hf_moe.storage.folders import TOKENIZER_FILES, WEIGHT_FILES, files_matching

Name = str | os.PathLike[str]

_ACCESS = ("cache_dir", "force_download", "local_files_only", "proxies", "token")
_AUTO_CLASSES = {
    "ForCausalLM": AutoModelForCausalLM,
    "LMHeadModel": AutoModelForCausalLM,
    "ForConditionalGeneration": AutoModelForImageTextToText,
    "ForSequenceClassification": AutoModelForSequenceClassification,
    "ForTokenClassification": AutoModelForTokenClassification,
    "DoubleHeadsModel": None,
    "Model": AutoModel,
}


def access_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `options` that say how to reach the Hub. They hold for an adapter and for its base alike."""
    return {name: options[name] for name in _ACCESS if name in options}


def file_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `options` that reading a model's config or tokenizer needs, apart from the revision."""
    own = {"subfolder": options.get("subfolder") or "", "trust_remote_code": options.get("trust_remote_code") or False}
    return access_options(options) | own


def locate(name: Name, subfolder: str = "") -> str:
    """Return `name` for `from_pretrained`, or raise for a mistyped folder, which that would take for a Hub id."""
    name = os.path.expanduser(name)
    if (name.startswith((".", "/")) or os.path.exists(name)) and not Path(name, subfolder, "config.json").is_file():
        raise FileNotFoundError(f"{name} is no model's folder: it has no config.json. Give a folder or a Hub id.")
    return name


def find_file(name: Name, file: str, revision: str | None, **options: Any) -> str | None:
    """Return the path of a file of the model `name`, downloading it if need be, or None if it has no such file."""
    place = access_options(options) | {"revision": revision, "subfolder": options.get("subfolder") or ""}
    return cached_file(os.path.expanduser(name), file, **place, **MISSING_FILE_IS_NONE)


def read_config(name: Name, revision: str | None = None, **options: Any) -> PreTrainedConfig:
    """Return the config of the model `name`."""
    place = file_options(options)
    try:
        config = AutoConfig.from_pretrained(path := locate(name, place["subfolder"]), revision=revision, **place)
    except (StrictDataclassError, TypeError) as error:
        raise ValueError(f"The config.json of {name} is not valid. {error}") from error
    if stated := stated_quantization(with_modelopt_file(config, path, revision=revision, **place)):
        config.quantization_config = stated  # Kimi K2.5 has it only in its text model's config.
    return config


def stored_format(config: PreTrainedConfig) -> str | None:
    """Return the format of a checkpoint's experts, if they were published or saved in one that our kernels read."""
    stated = dict(getattr(config, "quantization_config", None) or {})
    return stated["format"] if stated.get("quant_method") == "hf_moe" else published_format(config)


def auto_class(config: PreTrainedConfig) -> Any:
    """Return the Auto class for the head that a model was saved with."""
    architecture = (config.architectures or ["ForCausalLM"])[0]
    return auto_class_named(architecture, config.is_encoder_decoder)


def auto_class_named(architecture: str, is_encoder_decoder: bool = False) -> Any:
    """Return the Auto class that builds the model class of this name."""
    found = next((auto for ending, auto in _AUTO_CLASSES.items() if architecture.endswith(ending)), None)
    if found is None or (found is AutoModelForImageTextToText and is_encoder_decoder):
        raise ValueError(f"{architecture} is not supported. Use a causal language model, a classifier or a base model.")
    return found


def empty_model(config: PreTrainedConfig, auto: Any = None, trust_remote_code: bool = False) -> PreTrainedModel:
    """Build the model of `config` on the meta device, by the class `auto` or else with the head it was saved with."""
    with torch.device("meta"):
        return (auto or auto_class(config)).from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)


def load_weights(name: Name, config: PreTrainedConfig, auto: Any = None, /, **options: Any) -> PreTrainedModel:
    """Load a model, and raise if its checkpoint lacks a weight. On the CPU, the weights stay mapped from their files.

    Args:
        name: A folder or a Hub id.
        config: The checkpoint's config.
        auto: The Auto class to load it by, if not with the head that it was saved with. A classifier's head may then
            be missing, since it is the adapter that holds it.
        **options: For `from_pretrained`.
    """
    options = {"trust_remote_code": False, "output_loading_info": True, "ignore_mismatched_sizes": True} | options
    with _damage_explained(name):
        load = (auto or auto_class(config)).from_pretrained
        model, found = load(locate(name, options.get("subfolder") or ""), **options)
    lost = [*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])]
    if type(model).__name__.endswith("Classification") and [type(model).__name__] != config.architectures:
        lost = [key for key in lost if key.startswith(f"{model.base_model_prefix}.")]
    if lost:
        raise ValueError(
            f"{name} lacks {len(lost)} weights of the shapes in its config.json, such as {min(lost)}. "
            "Save or download it again."
        )
    return model


def check_intact(folder: Path) -> None:
    """Raise unless `folder` has a config and every file of its weights, to the last byte. This loads no weight."""
    if not (folder / "config.json").is_file() or not files_matching(folder, WEIGHT_FILES):
        raise FileNotFoundError(f"{folder} holds no model. Name the folder with config.json and model.safetensors.")
    files = set(folder.glob("model*.safetensors"))
    with _damage_explained(folder):
        if (index := folder / "model.safetensors.index.json").exists() and folder / "model.safetensors" not in files:
            files |= {folder / shard for shard in json.loads(index.read_bytes())["weight_map"].values()}
        for file in files:
            safe_open(file, "pt")


def load_tokenizer(name: Name, revision: str | None = None, **options: Any) -> PreTrainedTokenizerBase | None:
    """Return the tokenizer saved with a model, or None if there is none. Transformers would make up an empty one."""
    vocabularies = [file for file in TOKENIZER_FILES if file.startswith(("tokenizer.", "vocab.", "tiktoken."))]
    if not any(find_file(name, file, revision, **options) for file in vocabularies):
        return None
    try:
        return AutoTokenizer.from_pretrained(os.path.expanduser(name), revision=revision, **file_options(options))
    except Exception as error:  # the `tokenizers` library raises nothing narrower
        raise OSError(f"The tokenizer of {name} cannot be read ({error!r}). Save or download it again.") from error


def check_tokenizer(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> None:
    """Raise if `tokenizer` is another model's. Added tokens do not count: one for padding may never be embedded."""
    if tokenizer.vocab_size > config.vocab_size:
        raise ValueError(
            f"The tokenizer of {tokenizer.name_or_path} has {tokenizer.vocab_size:,} tokens, but the model embeds "
            f"{config.vocab_size:,}. Use the model's own tokenizer."
        )


def load_history(name: Name, revision: str | None = None, **options: Any) -> LogHistory:
    """Return the training log that was saved beside a model or an adapter. It is empty if none was."""
    state = find_file(name, "trainer_state.json", revision, **options)
    return read_history(state) if state else []


def read_history(path: Name) -> LogHistory:
    """Return the numbers in the log of a trainer_state.json."""
    try:
        log = json.loads(Path(path).read_bytes())["log_history"]
        return [
            {key: value for key, value in entry.items() if isinstance(value, int | float)}
            | {"step": int(entry["step"])}
            for entry in log
        ]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a state that Trainer wrote ({error!r}). Restore or remove it.") from error


@contextmanager
def _damage_explained(name: Name) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, json.JSONDecodeError) as error:
        raise OSError(f"The weights of {name} are damaged ({error}). Save or download them again.") from error
