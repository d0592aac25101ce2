"""Chats, templates and a way to see what a run would learn from them."""

import itertools
import json

from hf_moe.data.chats.template import ChatTemplate
from hf_moe.data.prepare import open_sources
from hf_moe.data.settings import DataSettings
from hf_moe.data.tokens import IGNORED, tokenize
from tests.helpers import tiny_tokenizer

CHATML = (
    "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' + (m.content or '') }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function.name }} {{ call.function.arguments | tojson }}</call>"
    "{% endfor %}<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
NO_TOOLS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
# As reasoning models do: the last answer always has a think block, and earlier ones lose theirs.
THINK = (
    "{% for m in messages %}{% set parts = m.content.split('</think>') %}{{ '<|im_start|>' + m.role + '\n' }}"
    "{% if m.role == 'assistant' and loop.last %}"
    "{% set thought = parts[0].replace('<think>', '') if parts | length > 1 else m.reasoning_content or '' %}"
    "{{ '<think>\n' + thought + '\n</think>\n\n' }}{% endif %}{{ parts[-1] }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
PIER = {"type": "object", "properties": {"pier": {"type": "string", "description": "Which"}}, "required": ["pier"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Time of high tide", "parameters": PIER}}]


def user(content):
    return {"role": "user", "content": content}


def answer(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(arguments):
    return {"id": "abcdefghi", "type": "function", "function": {"name": "tide", "arguments": arguments}}


def result(content):
    return {"role": "tool", "name": "tide", "tool_call_id": "abcdefghi", "content": content}


def chat_tokenizer(template=CHATML, tokens=("<|im_start|>", "<|im_end|>")):
    """A tokenizer whose end-of-text token is not the one that ends a turn."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def write_rows(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tokenized(path, tokenizer, max_length=100_000, **settings):
    source, _ = open_sources(DataSettings(str(path), **settings))
    return list(tokenize(source, tokenizer, ChatTemplate(tokenizer), max_length))


def marked(example, tokenizer):
    """The text of a tokenized `example`, with what is learned in ⟦ ⟧."""
    runs = itertools.groupby(zip(example.ids, example.labels, strict=True), lambda pair: pair[1] != IGNORED)
    return "".join(("⟦{}⟧" if on else "{}").format(tokenizer.decode([id_ for id_, _ in run])) for on, run in runs)
