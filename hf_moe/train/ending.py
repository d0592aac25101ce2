"""End a run's output with what the model now answers, and with the commands that come next."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hf_moe.data.prepare import Data
from hf_moe.reports.answers import answer, decode, printable

_MOST_NEW_TOKENS = 48
_PROMPT_CHARACTERS = 600


def show_results(names: Mapping[str, str], before: Mapping[str, float], after: Mapping[str, float]) -> str:
    """Return a sentence for each held-out figure in `names`, with its value `after` training and any from `before`."""

    def sentence(key: str) -> str:
        moments = {"before": before.get(key), "after": after.get(key)}
        values = ", ".join(f"{value:.3f} {moment}" for moment, value in moments.items() if value is not None)
        return f"Held-out {names[key]}: {values or 'not measured'}."

    return " ".join(map(sentence, names))


def show_answer(model: Any, data: Data) -> str:
    """Return one held-out prompt, with the start of the answer that `model` gives and of the one in the data."""
    prompt_ids, expected_ids = data.held_out_example()
    length = min(2 * len(expected_ids), _MOST_NEW_TOKENS) or _MOST_NEW_TOKENS
    prompt = data.abridge(decode(data.tokenizer, prompt_ids))
    try:
        answered = answer(model, data.tokenizer, prompt_ids, length, **data.held_out_example_inputs())
    except Exception as error:  # the model is saved by now, so the run has succeeded whatever `generate` raises
        return f"The model could not answer a held-out prompt: {error!r}"
    parts = {
        "A held-out prompt": printable("[...] " * (len(prompt) > _PROMPT_CHARACTERS) + prompt[-_PROMPT_CHARACTERS:]),
        f"The model's answer, up to {length} tokens": answered,
    }
    if expected_ids:
        parts["The data's answer"] = printable(decode(data.tokenizer, expected_ids[:length]))
    return "\n".join(f"--- {heading} ---\n{text}" for heading, text in parts.items())


def next_commands(folder: Path, held_out: str | None, can_export: bool, can_answer: bool = True) -> str:
    """Return the commands that try, measure and export the result in `folder`, ready to paste into a shell.

    Args:
        folder: The run's output folder.
        held_out: The run's own evaluation data, if it had any.
        can_export: Whether the result is an adapter or a converted model, which others need exported to load.
        can_answer: Whether it is a language model. If neither holds, there is no command and the text is empty.
    """
    commands = (
        [
            f"hf-moe chat {_quoted(folder)}",
            f"hf-moe eval {_quoted(folder)} {_quoted(held_out) if held_out else 'HELD_OUT.jsonl'}",
        ]
        if can_answer
        else []
    )
    if can_export:
        named = folder if folder.name not in ("", "..") else folder.resolve()
        commands.append(f"hf-moe export {_quoted(folder)} {_quoted(f'{named}-exported')}")
    return "Next:\n" * bool(commands) + "\n".join(f"  {printable(command)}" for command in commands)


def _quoted(path: str | Path) -> str:
    name = os.path.expanduser(path)
    return shlex.quote(os.path.join(os.curdir, name) if name.startswith("-") else name)  # which would be a flag
