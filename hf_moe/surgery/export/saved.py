"""Exporting what a folder or a Hub id holds: an adapter, a converted model, or a model with quantized experts."""

import logging
from pathlib import Path

import torch
from transformers import PreTrainedModel

from hf_moe.prepare.quantization.config import METHOD, stated_quantization
from hf_moe.prepare.quantization.toolkits.settings import MODELOPT_FILE
from hf_moe.prepare.sites import require_moe
from hf_moe.storage.adapters import is_adapter, read_adapter_config
from hf_moe.storage.bases import Base, find_base
from hf_moe.storage.card_facts import write_card
from hf_moe.storage.folders import check_destination, model_folder
from hf_moe.storage.loading import load_history, read_config
from hf_moe.storage.rewriting.carrying import carry_files
from hf_moe.storage.rewriting.rewrite import Change
from hf_moe.storage.rewriting.streamed import StreamedModel
from hf_moe.surgery.export.adapter import AdaptedModel
from hf_moe.surgery.export.files import ConfigFile, write_trained_files
from hf_moe.surgery.export.heads import without_old_head
from hf_moe.surgery.export.saved_converted import export_converted
from hf_moe.surgery.export.writing import Report, Request, open_stock, write_checked
from hf_moe.surgery.runtimes import pitfalls

logger = logging.getLogger(__name__)


def export_saved(request: Request) -> Report:
    """Write a stock checkpoint that computes what `request.model` does. If a check fails, nothing is written."""
    check_destination(request.output_dir, request.overwrite)
    if is_adapter(request.model, request.revision):
        if (adapter := read_adapter_config(request.model, request.revision)).is_prompt_learning:
            raise ValueError(
                f"{request.model} is a {adapter.peft_type.value} adapter, which changes no weight. Serve it with PEFT."
            )
        base = find_base(request.model, request.revision, request.base)
        check_destination(request.output_dir, request.overwrite, [request.model, base.name_or_path])
        return export_converted(request) if hasattr(base.config, "moe") else _export_adapter(request, base)
    if request.base is not None:
        raise ValueError(f"--base names the base of an adapter, but {request.model} is no adapter. Leave it out.")
    if hasattr(config := read_config(request.model, request.revision), "moe"):
        return export_converted(request)
    if not (request.quantize or request.dtype or stated_quantization(config).get("quant_method") == METHOD):
        raise ValueError(
            f"{request.model} is a stock {config.model_type} model, which needs no export. Name a converted model or "
            "an adapter, or ask for another form with --quantize or --dtype."
        )
    return _export_stock(request)


def _export_stock(request: Request) -> Report:
    """Write a stock MoE with the same values, but for rounding, in another format."""
    check_destination(request.output_dir, request.overwrite, [request.model])
    source = open_stock(request.model, request.revision)
    expected = StreamedModel(source.model, source.read).probe()
    with model_folder(request.output_dir, request.overwrite) as folder:
        config_file = ConfigFile(request.model, request.revision)
        report, model = write_checked(request, source, Change((), source.read), expected, config_file, folder)
        carry_files(request.model, request.revision, folder, outdated=[MODELOPT_FILE])
    _announce(request, model, request.model)
    return report


def _export_adapter(request: Request, base: Base) -> Report:
    """Write the stock MoE `base` with the adapter merged in."""
    adapted = AdaptedModel(request.model, request.revision, base)
    source, change = adapted.stored, adapted.change()
    require_moe(source.model, "Export")
    config_file = ConfigFile(base.name_or_path, base.revision)
    config_file.override(base.config_overrides, base.config.get_text_config().attribute_map)
    if not all(map(source.conversion_of, source.shapes)):
        config_file.set_head(source.model)
        source = without_old_head(source, base)
    if (size := adapted.model.config.get_text_config().vocab_size) != source.model.config.get_text_config().vocab_size:
        config_file.set_vocabulary(size)
    if not all(torch.equal(*map(adapted.merged, pair)) for pair in _ties_at_stake(source.model, change)):
        config_file.untie()
    with model_folder(request.output_dir, request.overwrite) as folder:
        report, model = write_checked(request, source, change, adapted.probe(), config_file, folder)
        write_trained_files(request.model, request.revision, base.name_or_path, base.revision, folder)
        carry_files(base.name_or_path, base.revision, folder, outdated=[MODELOPT_FILE])
    _announce(request, model, base.name_or_path)
    return report


def _ties_at_stake(model: PreTrainedModel, change: Change) -> list[tuple[str, str]]:
    """Return the pairs of tied weights of which `change` touches at least one."""
    return [pair for pair in model.all_tied_weights_keys.items() if any(name in change.names for name in pair)]


def _announce(request: Request, model: PreTrainedModel, base_name: str) -> None:
    """Write the card of the finished export, and warn of runtimes that would load it wrongly."""
    for warning in pitfalls(model.config):
        logger.warning(warning)
    model.name_or_path, model.log_history = base_name, load_history(request.model, request.revision)
    write_card(model, Path(request.output_dir).expanduser())
