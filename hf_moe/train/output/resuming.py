"""Decide what a run does about an earlier one in its folder: continue it, replace it or refuse. Nothing is written."""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path

from hf_moe.prepare.lora.base_identity import fingerprint
from hf_moe.prepare.lora.base_record import BaseRecord
from hf_moe.storage.adapters import is_adapter, read_adapter_config
from hf_moe.storage.folders import check_destination, check_inputs_survive
from hf_moe.train.output.checkpoints import Shapes, checkpoints_in, find_damage, has_optimizer, is_complete, read_state
from hf_moe.train.output.folder import unfinished_run
from hf_moe.train.output.record import RECIPE_FILE, Record
from hf_moe.train.recipes.settings import RunSettings

logger = logging.getLogger(__name__)

# What may differ when an interrupted run moves to other hardware.
CIRCUMSTANCES = {
    "compile",
    "max_pass_tokens",
    "offload_experts",
    "expert_parallel_size",
    "schedule_group_size",
    "shadow_experts",
    "per_device_train_batch_size",
    "per_device_eval_batch_size",
    "gradient_accumulation_steps",
    "gradient_checkpointing",
    "gradient_checkpointing_kwargs",
}
# What a checkpoint's own state would override, and so cannot change.
_FIXED = {"task", "seed", "optim", "optim_args", "optim_target_modules", "use_peft", "use_rslora", "train_vision_tower"}
_FIXED |= {"lora_r", "lora_alpha", "lora_target_modules", "lora_target_parameters", "lora_modules_to_save"}
# These schedules keep their rate in their state. The others are a function of the step, and take new settings.
_STATEFUL_SCHEDULES = {"reduce_lr_on_plateau", "greedy"}
_SCHEDULE = {"learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs"}
_OPTIMIZER = {"weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "warmup_steps"}


@dataclass(frozen=True)
class Start:
    """Says how a run starts.

    Attributes:
        record: The run's own record.
        checkpoints: The checkpoints that it may continue, best first. With none it starts anew.
        discard: Whether it removes the checkpoints in its folder.
        replace: Whether it may replace a model there.
    """

    record: Record
    checkpoints: list[Path]
    discard: bool
    replace: bool


def check_folder(run: RunSettings, record: Record, inputs: list[str | Path | None]) -> None:
    """Raise if the run with this `record` would replace a model unasked, or delete any of its `inputs`."""
    folder = Path(run.output_dir).expanduser()
    check_destination(folder, _may_replace(run, record, unfinished_run(folder)), inputs)
    check_inputs_survive(checkpoints_in(folder), inputs)  # `overwrite` would remove them, and so in time would rotation


def plan_start(run: RunSettings, record: Record) -> Start:
    """Decide how the run with this `record` starts. Raises if it would mix with another unasked."""
    folder, asked = Path(run.output_dir).expanduser(), run.resume_from_checkpoint
    unfinished, found = unfinished_run(folder), list(filter(is_complete, checkpoints_in(folder)))
    replace, repeated = _may_replace(run, record, unfinished), _is_repeated(record, unfinished)
    record = dataclasses.replace(record, saving=_was_saving(record, unfinished))

    if run.overwrite:
        requeued = repeated and unfinished is not None and _is_identical(record, unfinished)
        return Start(record, found if requeued else [], discard=not requeued, replace=True)
    if isinstance(asked, str) and not (repeated and found):  # else it has made progress since, which it keeps
        if not is_complete(named := Path(asked).expanduser()):
            raise FileNotFoundError(f"{named} is not a complete checkpoint. Name one, or pass true for the last.")
        if found and not _continues_here(run):
            raise _another_run(folder, {"resume_from_checkpoint"})
        found = [named]
    elif asked is True and not found:
        raise FileNotFoundError(f"{folder} has no complete checkpoint. Remove resume_from_checkpoint to start anew.")
    elif found and not asked:
        earlier = Record.of_checkpoint(found[0])
        changes = record.changes(earlier) - CIRCUMSTANCES if earlier else {f"having no {RECIPE_FILE}"}
        if asked is False or changes:
            raise _another_run(folder, changes or {"resume_from_checkpoint"})
    if found:
        _check_can_continue(run, record, found[0])
    if unfinished and not record.resumed_from and not record.changes(unfinished):  # it is still that command's run
        record = dataclasses.replace(record, overwrite=unfinished.overwrite, resumed_from=unfinished.resumed_from)
    return Start(record, found, discard=False, replace=replace)


def intact_checkpoint(run: RunSettings, start: Start, expected: Shapes) -> Path | None:
    """Return the first of the checkpoints of `start` that is intact, for a model with the `expected` weights."""
    damaged: list[str] = []
    for checkpoint in start.checkpoints:
        if (damage := find_damage(checkpoint, expected)) is None:
            for line in damaged:
                logger.warning(f"{line}. The run goes on from {checkpoint}.")
            if damaged:
                _check_can_continue(run, start.record, checkpoint)
            _check_state(run, start.record, checkpoint, expected)
            return checkpoint
        damaged.append(f"{checkpoint} cannot be resumed: {damage}")
    if not damaged:
        return None
    others = (path for path in checkpoints_in(start.checkpoints[0].parent) if path not in start.checkpoints)
    if intact := next((path for path in others if is_complete(path) and not find_damage(path, expected)), None):
        raise OSError(f"{damaged[0]}. Pass --resume_from_checkpoint {intact}, which is intact.")
    if run.overwrite:
        logger.warning(f"{damaged[0]}, and no other is intact. The run starts anew.")
        return None
    raise OSError(f"{damaged[0]}, and no other is intact. Restore it, or start anew with --overwrite.")


def _is_repeated(record: Record, unfinished: Record | None) -> bool:
    """Return whether the same command began the `unfinished` run, though perhaps on other hardware."""
    return (
        unfinished is not None
        and (record.overwrite, record.resumed_from) == (unfinished.overwrite, unfinished.resumed_from)
        and record.changes(unfinished) <= CIRCUMSTANCES
    )


def _is_identical(a: Record, b: Record) -> bool:
    """Return whether the run `a` has the settings, the data and the model of the earlier run `b`."""
    return (a.settings, a.data, a.model) == (b.settings, b.data, b.model) and b.model_files in (None, a.model_files)


def _was_saving(record: Record, unfinished: Record | None) -> bool:
    return unfinished is not None and unfinished.saving and record.changes(unfinished) <= CIRCUMSTANCES


def _continues_here(run: RunSettings) -> bool:
    asked, folder = run.resume_from_checkpoint, Path(run.output_dir).expanduser().resolve()
    return folder in Path(asked).expanduser().resolve().parents[:2] if isinstance(asked, str) else bool(asked)


def _may_replace(run: RunSettings, record: Record, unfinished: Record | None) -> bool:
    return run.overwrite or _continues_here(run) or _was_saving(record, unfinished)


def _another_run(folder: Path, changes: set[str]) -> FileExistsError:
    return FileExistsError(
        f"{folder} holds the checkpoints of a run that differs in {', '.join(sorted(changes))}. Choose another "
        "output_dir, continue that run with --resume_from_checkpoint, or discard it with --overwrite."
    )


def _check_can_continue(run: RunSettings, record: Record, checkpoint: Path) -> None:
    """Raise if the run would pass over one of its settings, or over a change in what it learns from."""
    if (earlier := Record.of_checkpoint(checkpoint)) is None:
        return
    changes, fixed = record.changes(earlier), set(_FIXED)
    if "moe" in changes:
        raise ValueError(f"{checkpoint} was trained with other MoE settings: {earlier.settings.get('moe')}. Use those.")
    if _STATEFUL_SCHEDULES & {each.settings.get("lr_scheduler_type") for each in (record, earlier)}:
        fixed |= _SCHEDULE
    if "deepspeed" in record.settings:
        fixed |= _SCHEDULE | _OPTIMIZER
    model = Path(record.settings["model_name_or_path"]).expanduser()
    if (record.model is None or record.model != earlier.model) and model.resolve() != checkpoint.resolve():
        fixed |= {"model_name_or_path"}
    if record.settings.get("use_peft"):  # its checkpoints leave out the model
        fixed |= {"model_revision"}
    if (
        not changes & fixed
        and model.resolve() != checkpoint.resolve()
        and _has_changed(model, record, earlier, checkpoint)
    ):
        raise ValueError(
            f"The weights in {model} have changed since {checkpoint} was written, or its config.json has. "
            "Restore the model, or start anew with --overwrite."
        )
    for key in sorted(changes & fixed):
        was = f"{key}={earlier.settings[key]}" if key in earlier.settings else f"the default {key}"
        raise ValueError(
            f"{checkpoint} was trained with {was}, which a resumed run cannot change. Use that, or start a new run "
            "from its weights, with another output_dir."
        )
    if earlier.data not in (None, record.data) and not run.allow_new_data:
        raise ValueError(
            f"The data ({record.settings['dataset_name']}, the held-out data or the chat template) has changed since "
            f"{checkpoint} was written, so the run would skip or repeat examples. Restore it, pass --allow_new_data "
            "to go on all the same, or start anew with --overwrite."
        )


def _has_changed(model: Path, record: Record, earlier: Record, checkpoint: Path) -> bool:
    """Return whether the folder `model` differs from the one that `checkpoint` was trained from, by its records."""
    if earlier.model not in (None, record.model):
        return True
    # The base of an adapter that the run went on from has been checked against that adapter's own record.
    if record.model is not None and record.settings.get("use_peft") and not is_adapter(model):
        base = BaseRecord.read(read_adapter_config(checkpoint).auto_mapping, checkpoint)
        return base is not None and base.fingerprint is not None and base.fingerprint != fingerprint(model)
    return None not in (earlier.model_files, record.model_files) and earlier.model_files != record.model_files


def _check_state(run: RunSettings, record: Record, checkpoint: Path, expected: Shapes) -> None:
    state, earlier = read_state(checkpoint), Record.of_checkpoint(checkpoint)
    if state.global_step > (steps := record.settings.get("max_steps", -1)) > 0:
        raise ValueError(f"{checkpoint} is past max_steps={steps}. Raise that, or name an earlier checkpoint.")
    best = Path(state.best_model_checkpoint or checkpoint)
    if record.settings.get("load_best_model_at_end") and best.is_dir() and (damage := find_damage(best, expected)):
        raise OSError(f"{best}, the best so far, cannot be loaded: {damage}. Restore or remove it.")
    if not has_optimizer(checkpoint):
        logger.warning(f"{checkpoint} holds only weights, so the optimizer and its schedule start afresh.")
    if earlier and earlier.rows_per_step not in (None, record.rows_per_step):
        logger.warning(
            f"A step had {earlier.rows_per_step} rows and now has {record.rows_per_step}, so this epoch will skip or "
            "repeat some. Set gradient_accumulation_steps to make up the difference."
        )
