"""What a run does about an earlier one in its output folder: continue it, replace it or refuse."""

import re
import shutil
from pathlib import Path

from hf_moe.folders import check_destination
from hf_moe.recipes.distributed import is_complete, last_checkpoint
from hf_moe.recipes.recipe import Recipe, read_recipe

RECIPE_FILE = "resolved_recipe.yaml"
# What may differ when an interrupted run moves to other hardware, or to another folder.
_CIRCUMSTANCES = {
    "output_dir",
    "expert_parallel_size",
    "schedule_group_size",
    "shadow_experts",
    "per_device_train_batch_size",
    "per_device_eval_batch_size",
    "gradient_accumulation_steps",
}


def checkpoint_to_resume(recipe: Recipe) -> str | None:
    """The checkpoint that this run continues, if any. Raises if the run would replace or mix with another unasked."""
    folder, asked = Path(recipe.run.output_dir).expanduser(), recipe.run.resume_from_checkpoint
    named = Path(asked).expanduser() if isinstance(asked, str) else None
    continues_here = asked is True or (named is not None and named.resolve().parent == folder.resolve())
    check_destination(folder, overwrite=recipe.run.overwrite or continues_here)
    if recipe.run.overwrite:
        return None

    last = last_checkpoint(str(folder))
    if named is not None and not is_complete(named):
        raise FileNotFoundError(f"{named} is not a complete checkpoint. Name one, or pass true for the last.")
    if asked is True and last is None:
        raise FileNotFoundError(f"{folder} has no complete checkpoint. Remove resume_from_checkpoint to start anew.")
    if last is not None and not continues_here and (asked is not None or _changes(recipe, folder) - _CIRCUMSTANCES):
        changes = ", ".join(sorted(_changes(recipe, folder) - _CIRCUMSTANCES)) or "resume_from_checkpoint"
        raise FileExistsError(
            f"{folder} holds the checkpoints of a run that differs in {changes}. Choose another output_dir, continue "
            "that run with --resume_from_checkpoint, or discard it with --overwrite."
        )
    checkpoint = last if named is None else str(named)
    if checkpoint is not None and "moe" in _changes(recipe, Path(checkpoint).parent):
        raise ValueError(f"{checkpoint} was trained with other MoE settings; see the {RECIPE_FILE} beside it.")
    return checkpoint


def claim_folder(recipe: Recipe) -> None:
    """Record the run in its folder. A model that is to be overwritten stays until its successor is whole."""
    folder = Path(recipe.run.output_dir).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    if recipe.run.overwrite:
        for path in folder.iterdir():
            if re.fullmatch(r"checkpoint-\d+", path.name):
                shutil.rmtree(path)
    recipe.save(folder / RECIPE_FILE)


def _changes(recipe: Recipe, folder: Path) -> set[str]:
    """The keys in which `recipe` differs from the one that ran in `folder`."""
    if not (folder / RECIPE_FILE).is_file():
        return {f"having no {RECIPE_FILE}"}
    old, new = read_recipe(str(folder / RECIPE_FILE)).to_dict(), recipe.to_dict()
    return {key for key in old.keys() | new.keys() if old.get(key) != new.get(key)}
