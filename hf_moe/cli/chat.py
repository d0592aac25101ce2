"""Talk to a model or an adapter, as it was trained. Nothing is merged or written.

  hf-moe chat tuned --prompt "What is 12 times 13?"
  hf-moe chat tuned --image receipt.jpg --prompt "What is the total?"
  hf-moe chat tuned

Without --prompt, each line that you type is a turn of one conversation. /clear begins a new one, /image FILE adds
a picture to your next turn, Ctrl-C stops an answer, and Ctrl-D ends. A model without a chat template continues each
line as plain text.
"""

import argparse
import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from hf_moe.cli.results import add_model_arguments, open_model, open_tokenizer, require_language_model, spellings
from hf_moe.validation import Count, NonNegative, check

# gpt-oss writes its reasoning and its answer in channels. Its template takes back only the answer's text.
_FINAL_CHANNEL = "<|channel|>final<|message|>"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--prompt", metavar="TEXT", help="answer this and exit")
    parser.add_argument(
        "--image",
        action="append",
        default=[],
        metavar="FILE",
        help="a picture or its URL, for the first turn; repeatable",
    )
    parser.add_argument(*spellings("max_image_pixels"), type=int, metavar="N", help="by default that of training")
    parser.add_argument("--system", metavar="TEXT", help="a system message to begin with")
    parser.add_argument("--plain", action="store_true", help="continue the text as it is, without the chat template")
    parser.add_argument(*spellings("max_new_tokens"), type=int, default=1024, metavar="N", help="default: %(default)s")
    parser.add_argument("--temperature", type=float, help="0 takes the likeliest token; by default the model's setting")
    parser.add_argument("--seed", type=int, help="makes sampled answers repeat")


def run(args: argparse.Namespace) -> None:
    from transformers import set_seed

    check("max_new_tokens", args.max_new_tokens, Count)
    check("temperature", args.temperature or 0.0, NonNegative)
    check("max_image_pixels", 1 if args.max_image_pixels is None else args.max_image_pixels, Count)
    if args.image and args.plain:
        raise ValueError("--image needs the chat template, which gives a picture its place. Leave out --plain.")
    pictures = list(map(_open_picture, args.image))
    if args.prompt is not None and not args.prompt.strip():
        raise ValueError("--prompt is empty. Give it a text, or leave it out for a conversation.")
    tokenizer = open_tokenizer(args)
    chats = bool(tokenizer.chat_template) and not args.plain
    if args.system is not None and not chats:
        raise ValueError("--system needs a chat template, and plain text has none. Put the text in your prompt.")
    model = require_language_model(open_model(args, tokenizer, args.base), args.model)
    vision = _open_vision(args, model, tokenizer) if pictures else None
    chats = chats or vision is not None  # The processor may have brought a template.
    if not chats and not args.plain:
        _tell(f"{args.model} has no chat template, so it continues your text.")
    if args.seed is not None:
        set_seed(args.seed)

    conversation = Conversation(model, tokenizer, chats, args, vision)
    conversation.waiting_pictures = pictures
    if args.prompt is not None:
        conversation.reply_to(args.prompt)
    else:
        _converse(conversation)


class Conversation:
    """The turns so far, and the model that adds to them. If it does not chat, each turn stands alone.

    Attributes:
        waiting_pictures: Those that go with the user's next turn.
    """

    def __init__(self, model: Any, tokenizer: Any, chats: bool, args: argparse.Namespace, vision: Any = None) -> None:
        from hf_moe.reports.answers import stop_tokens

        self.model, self.tokenizer, self.chats = model, tokenizer, chats
        self.args, self.vision = args, vision
        self.waiting_pictures: list[Any] = []
        self.max_new_tokens = args.max_new_tokens
        self.sampling: dict[str, Any] = {} if args.temperature is None else {"do_sample": args.temperature > 0}
        if args.temperature:
            self.sampling["temperature"] = args.temperature
        self.stops = stop_tokens(model, tokenizer) | (_ends_of_turn(tokenizer) if chats else set())
        self.opening: list[dict[str, Any]] = [] if args.system is None else [{"role": "system", "content": args.system}]
        self.messages = list(self.opening)

    def clear(self) -> None:
        """Forget all turns but the system's."""
        self.messages, self.waiting_pictures = list(self.opening), []

    def add_picture(self, name: str) -> None:
        """Have the picture at this path or URL go with the user's next turn."""
        if not self.chats:
            raise ValueError("a picture needs the chat template, and plain text has none.")
        self.vision = self.vision or _open_vision(self.args, self.model, self.tokenizer)
        self.waiting_pictures.append(_open_picture(name))

    def reply_to(self, text: str) -> None:
        """Print the model's answer to `text` as it comes. Both turns join the conversation once it is complete."""
        from hf_moe.data.pictures.references import place_pictures
        from hf_moe.reports.answers import PrintableStreamer, decode, generate

        turn = place_pictures([{"role": "user", "content": text}], self.waiting_pictures or None)
        messages, self.waiting_pictures = [*self.messages, *turn], []
        if any("pictures" in message for message in messages):
            prompt, inputs = self._prompt_with_pictures(messages)
        else:
            prompt, inputs = self._prompt_ids(messages), {}
        streamer = PrintableStreamer(self.tokenizer, self.stops, _show)
        options = self.sampling | inputs | {"streamer": streamer}
        new_ids = generate(self.model, prompt, self.stops, self.max_new_tokens, **options)
        _show("\n")
        if new_ids[-1] in self.stops:
            new_ids.pop()
        else:
            limit = "--max_new_tokens" if len(new_ids) == self.max_new_tokens else "the model's last position"
            _tell(f"The answer was cut after {len(new_ids):,} tokens, at {limit}.")
        if self.chats:
            self.messages = [*messages, {"role": "assistant", "content": _content(decode(self.tokenizer, new_ids))}]

    def _prompt_with_pictures(self, messages: list[dict[str, Any]]) -> tuple[list[int], dict[str, Any]]:
        """Return the tokens of `messages` as a run renders them, and the inputs of their pictures."""
        import torch

        from hf_moe.data.chats.template import ChatTemplate
        from hf_moe.data.records import Chat, pictures_in

        chat = Chat(messages, [], where="the conversation")
        text = self.vision.expand(chat, ChatTemplate(self.tokenizer).prompt(messages, chat), []).text
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        return ids, self.vision.inputs(torch.tensor([ids]), [pictures_in(chat)])

    def _prompt_ids(self, messages: list[dict[str, str]]) -> list[int]:
        from jinja2 import TemplateError

        from hf_moe.data.records import find_half
        from hf_moe.data.tokens import opening_ids

        if any(find_half(message["content"]) for message in messages):
            raise ValueError("the text is not valid in this terminal's encoding. Type it in UTF-8.")
        if not self.chats:
            return opening_ids(self.tokenizer) + self.tokenizer.encode(
                messages[-1]["content"], add_special_tokens=False
            )
        try:
            return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True).input_ids
        except TemplateError as error:
            raise ValueError(f"the chat template refuses the conversation: {error}") from error


def _converse(conversation: Conversation) -> None:
    """Answer each line of the standard input. At a terminal, a turn that fails does not end the conversation."""
    at_terminal = sys.stdin.isatty()
    if at_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives `input` its editing keys and its history)
        _tell("/clear begins a new conversation, Ctrl-C stops an answer, and Ctrl-D ends.")
    while True:
        try:
            line = input("> " if at_terminal else "")
        except EOFError:
            return
        try:
            if line.strip() == "/clear":
                conversation.clear()
            elif line.split()[:1] == ["/image"]:
                conversation.add_picture(_unquoted(line.strip().removeprefix("/image").strip()))
            elif line.strip():
                conversation.reply_to(line)
        except (ValueError, KeyboardInterrupt) as error:
            if not at_terminal:
                raise
            _tell(f"Not answered: {error} Try /clear." if isinstance(error, ValueError) else "\nThat turn is dropped.")


def _open_picture(name: str) -> Any:
    from hf_moe.data.pictures.opening import open_picture

    return open_picture(name, Path(), fetches=True)  # To type a URL is to ask for it.


def _open_vision(args: argparse.Namespace, model: Any, tokenizer: Any) -> Any:
    from hf_moe.data.pictures.vision import Vision
    from hf_moe.storage.processors import load_processor, trained_image_pixels

    try:
        processor = load_processor(model.config, tokenizer, args.model, args.revision, args.base)
    except ValueError as error:
        raise ValueError(f"there is a picture, but {error}") from error
    vision = Vision(processor, args.max_image_pixels or trained_image_pixels(args.model))
    vision.lend_template(tokenizer)
    return vision


def _unquoted(name: str) -> str:
    """Return a file's `name` without the quotes or backslashes that a terminal adds when the file is dropped on it."""
    with suppress(ValueError):
        if not os.path.exists(name) and len(words := shlex.split(name)) == 1:
            return words[0]
    return name


def _ends_of_turn(tokenizer: Any) -> set[int]:
    """Return the tokens with which the chat template ends an answer. A base model's config may not know them."""
    from hf_moe.data.chats.template import ChatTemplate
    from hf_moe.data.records import Chat

    template = ChatTemplate(tokenizer)
    with suppress(ValueError):  # A template that cannot be trained on may still be talked through.
        template.render(Chat([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}], [1]))
    return template.end_ids


def _content(answer: str) -> str:
    """Return the part of an `answer` that the chat template takes as the assistant's turn."""
    if not answer.startswith("<|channel|>"):
        return answer
    return answer.partition(_FINAL_CHANNEL)[2]  # This is empty if the answer was cut while the model was reasoning.


def _show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def _tell(note: str) -> None:
    print(note, file=sys.stderr, flush=True)
