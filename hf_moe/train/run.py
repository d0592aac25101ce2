"""Follow a plan: load, evaluate, train, evaluate, save and upload."""

import os
from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path

from torch import Tensor
from transformers import PrinterCallback, ProgressCallback, set_seed

from hf_moe.compat.numpy_pickles import either_numpy
from hf_moe.compat.reference_adapter import keeping_adapters
from hf_moe.compat.trainer import AttachesItself
from hf_moe.data.formats.base import RowFormat
from hf_moe.data.packing import collate
from hf_moe.data.settings import longest_example
from hf_moe.prepare.callbacks.load_balancing import LoadBalancingCallback
from hf_moe.prepare.callbacks.router_rate import RouterLearningRate
from hf_moe.prepare.compiling import forgo_block_graphs
from hf_moe.storage.card_facts import write_card
from hf_moe.storage.folders import model_folder
from hf_moe.storage.hub import push_folder
from hf_moe.storage.rewriting.carrying import carry_files, carry_over
from hf_moe.train import console
from hf_moe.train.arguments import training_arguments
from hf_moe.train.ending import next_commands, show_answer, show_results
from hf_moe.train.fitting.job import FROZEN, REFERENCE, TRAINED
from hf_moe.train.inheritance import inherit
from hf_moe.train.model.chaining import with_peft_implied
from hf_moe.train.model.loading import load_model
from hf_moe.train.output import folder as output
from hf_moe.train.output.checkpoints import STATE_FILE
from hf_moe.train.output.resuming import intact_checkpoint
from hf_moe.train.output.saving import rehearse, saved_shapes, write_model
from hf_moe.train.output.shards import prepare_to_resume
from hf_moe.train.overhead import LessOverhead
from hf_moe.train.passes import JoinedPasses
from hf_moe.train.pictures import save_processor
from hf_moe.train.plan import Plan, make_plan
from hf_moe.train.preview.summary import describe_plan
from hf_moe.train.recipes.recipe import Recipe
from hf_moe.train.safety import SafeRun
from hf_moe.train.tasks.task import Setup
from hf_moe.train.throughput import Throughput


def run_recipe(recipe: Recipe) -> SafeRun | None:
    """Do the run of `recipe`. Every rank calls this. Whatever can be refused is refused before the weights load.

    Returns:
        The Trainer, with the trained model; None after a dry run.
    """
    recipe, inherited = inherit(with_peft_implied(recipe))
    arguments = training_arguments(recipe)
    writes = arguments.process_index == 0 and not recipe.run.dry_run
    with output.hold(Path(arguments.output_dir)) if writes else nullcontext():
        return follow(make_plan(recipe, arguments, inherited))


def follow(plan: Plan) -> SafeRun | None:
    """Carry out `plan`, and return the Trainer, or None after a dry run."""
    is_first_rank, run = plan.arguments.process_index == 0, plan.run
    say = console.show if is_first_rank else lambda _: None
    say(console.aligned(describe_plan(plan)))
    if run.dry_run:
        say(f"\n{console.show_examples(plan.data)}\n\nThis was a dry run: nothing was trained or written.")
        return None

    set_seed(plan.arguments.seed)
    trainer = build_trainer(plan)
    with console.one_bar():
        after = _train(trainer, plan, say)
        _save(trainer, plan)
    say(f"\n{show_results(plan.task.results, trainer.baseline, after)} The model is in {trainer.folder}.")
    if run.push_to_hub and is_first_rank:
        options = {"private": run.hub_private_repo, "token": run.hub_token, "revision": run.hub_revision}
        say(f"Uploaded to {push_folder(trainer.folder, run.repo_id, **options).repo_url}.")
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    # One rank cannot generate alone with a model whose weights are spread over all of them.
    is_spread = plan.sharding or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    if is_first_rank and not is_spread and not plan.task.scores:
        say(f"\n{show_answer(model, plan.data)}")
    can_export = plan.model.lora is not None or hasattr(model.config, "moe")
    held_out = plan.data_settings.eval_dataset_name if plan.data.format == RowFormat() else None  # which `eval` reads
    if commands := next_commands(trainer.folder, held_out, can_export, can_answer=not plan.task.scores):
        say(f"\n{commands}")
    return trainer


def build_trainer(plan: Plan) -> SafeRun:
    """Load the model of `plan`, and return its task's Trainer with the mixins that every run has."""
    task, load = plan.task, partial(load_model, plan.model, plan.arguments.device, plan.sharding)
    goes_on = plan.model.starting_adapter is not None
    copies_adapter = bool(plan.sharding) and goes_on and task.has_reference(plan.arguments)
    model = load(compile=plan.compile.on, keep_gib=plan.fit.keep_gib(TRAINED), copies_adapter=copies_adapter)
    if not plan.fit.layout.has_graphs:
        forgo_block_graphs(model)
    longest, generates = longest_example(plan.data_settings, plan.model.config), task.rollouts is not None
    setup = Setup(
        model=model,
        data=plan.data,
        arguments=plan.arguments,
        max_length=longest,
        load_copy=partial(load, compile=False, keep_gib=plan.fit.keep_gib(REFERENCE)),
        has_trained_adapter=goes_on,
        frozen_keep_gib=plan.fit.keep_gib(FROZEN),
    )
    callbacks = [LoadBalancingCallback()]
    if plan.run.router_learning_rate is not None:
        callbacks.append(RouterLearningRate(plan.run.router_learning_rate))
    mixins: list[type] = [AttachesItself, task.joined_passes or JoinedPasses, Throughput, SafeRun, LessOverhead]
    trainer_class = type("RunTrainer", (*mixins, task.trainer), {})
    with keeping_adapters(model) if plan.sharding else nullcontext():
        return trainer_class(
            model=model,
            args=plan.arguments,
            train_dataset=plan.data.train,
            eval_dataset=plan.data.held_out,
            processing_class=plan.data.tokenizer,
            callbacks=callbacks,
            record=plan.start.record,
            pass_size=plan.fit.passes,
            probe=None if task.learns_next_token or task.scores else _probe(plan),
            probes_each_update=generates,
            generates=generates,
            **task.trainer_options(setup),
        )


def _probe(plan: Plan) -> dict[str, Tensor]:
    """Return a batch of one short held-out example, with a label on every token."""
    prompt, answer = plan.data.held_out_example()
    ids = prompt + (answer or prompt[:1])  # a loss needs two tokens
    return collate([{"input_ids": ids, "labels": ids}])


def _train(trainer: SafeRun, plan: Plan, say: Callable[[str], None]) -> dict[str, float]:
    """Take over the output folder, train, and return the held-out figures."""
    checkpoint = intact_checkpoint(plan.run, plan.start, saved_shapes(trainer.model))
    trainer.accelerator.wait_for_everyone()  # every rank has judged the folder as it was
    if trainer.args.should_save:
        rehearse(trainer.model, trainer.processing_class, trainer.args, plan.run.save_trained_only)
        output.claim(trainer.folder, plan.recipe_text, plan.start.record, checkpoint, plan.start.discard)
    trainer.accelerator.wait_for_everyone()
    if checkpoint is not None:
        say(f"Resuming from {checkpoint}.")
        prepare_to_resume(trainer, checkpoint)

    for stock in (ProgressCallback, PrinterCallback):
        trainer.remove_callback(stock)
    sample = None if plan.task.rollouts is None else trainer.latest_completion
    with closing(console.Progress(plan.task.columns, sample)) as progress, either_numpy():
        trainer.add_callback(progress)
        trainer.train(str(checkpoint) if checkpoint else None)
    figures = trainer.evaluate()
    trainer.check_sound(figures["eval_loss"])
    return figures


def _save(trainer: SafeRun, plan: Plan) -> None:
    weights = trainer.accelerator.get_state_dict(trainer.model)  # a collective, where the weights are sharded
    if trainer.args.should_save:
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        model.config.use_cache = True  # Trainer turns it off, and generation wants it
        options = {"trained_only": True} if plan.run.save_trained_only else {}
        with model_folder(trainer.folder, overwrite=plan.start.replace) as arriving:
            write_model(model, trainer.processing_class, arriving, state_dict=weights, **options)
            if plan.model.lora is None:
                carry = carry_files if plan.run.save_trained_only or plan.task.scores else carry_over
                carry(plan.model.name, plan.model.revision, arriving)
            save_processor(plan.model, plan.data, arriving)
            trainer.state.save_to_json(arriving / STATE_FILE)
            output.begin_last_save(trainer.folder, plan.start.record)
        dataset = os.path.expanduser(plan.data_settings.dataset_name)
        write_card(model, trainer.folder, dataset=dataset, note=plan.run.card_note)
        output.finish(trainer.folder)
    trainer.accelerator.wait_for_everyone()
