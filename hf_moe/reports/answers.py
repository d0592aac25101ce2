"""Having a model answer a prompt, and showing its text so that nothing in it can steer a terminal."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase, TextStreamer

from hf_moe.reports.measure import evaluating

# Control characters other than the tab and the newline, and those that reorder a line or cannot be encoded.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Return `text` with each character that a terminal would act on spelt out, as in a Python string."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def answer(
    model: Any, tokenizer: PreTrainedTokenizerBase, prompt_ids: Sequence[int], max_new_tokens: int = 64, **inputs: Any
) -> str:
    """Return the printable text with which `model` continues a prompt, taking the likeliest token each time.

    The model is left in the mode that it had, and no random number is drawn. `inputs` are those of any pictures.
    """
    stops = stop_tokens(model, tokenizer)
    new_ids = generate(model, prompt_ids, stops, max_new_tokens, do_sample=False, **inputs)
    return printable(decode(tokenizer, [token for token in new_ids if token not in stops]))


def stop_tokens(model: Any, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """Return the tokens that end an answer, by the model's generation config and by its tokenizer."""
    stated = model.generation_config.eos_token_id
    return {*(stated if isinstance(stated, list | tuple) else [stated]), tokenizer.eos_token_id} - {None}


def generate(
    model: Any, prompt_ids: Sequence[int], stops: Collection[int], max_new_tokens: int, **options: Any
) -> list[int]:
    """Return the tokens that `model` adds to a prompt, up to one of the `stops`, the limit or its last position.

    The `options` are for `model.generate`, and may hold the inputs of the prompt's pictures.
    """
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if positions and len(prompt_ids) >= positions:
        raise ValueError(f"the prompt has {len(prompt_ids):,} tokens, and the model has {positions:,} positions.")
    if positions:
        max_new_tokens = min(max_new_tokens, positions - len(prompt_ids))
    prompt = torch.tensor([list(prompt_ids)], device=model.device)
    options = {key: value.to(model.device) if torch.is_tensor(value) else value for key, value in options.items()}
    with evaluating(model):
        output = model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=max_new_tokens,
            max_length=None,
            eos_token_id=sorted(stops) or None,
            pad_token_id=0,  # A single row is never padded, but `generate` warns if it has no such token.
            use_cache=True,  # A Trainer turns this off in the config.
            num_beams=1,
            num_return_sequences=1,
            return_dict_in_generate=False,
            **options,
        )
    return output[0, len(prompt_ids) :].tolist()


def decode(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int]) -> str:
    """Return the text of `ids` exactly. Special tokens stay, as they may mark a model's reasoning or a tool call."""
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)


class PrintableStreamer(TextStreamer):
    """Hands `show` the printable text of an answer as it is generated, without the token that ends it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stops: Collection[int], show: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, clean_up_tokenization_spaces=False)
        self.stops, self.show = stops, show

    def put(self, value: torch.Tensor) -> None:
        if self.next_tokens_are_prompt or value.item() not in self.stops:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.show(printable(text))
