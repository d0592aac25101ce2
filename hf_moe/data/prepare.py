"""Make the training rows and the held-out rows of a run, and note what the run should know about them."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import datasets
import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from hf_moe.data.chats.template import PLAIN_CHAT_TEMPLATE
from hf_moe.data.formats.base import Encoding, RowFormat
from hf_moe.data.packing import Row, collate, count_learned, keep_apart
from hf_moe.data.pictures.batches import STORED_PICTURES, Collator, PictureCollator, stored_pictures
from hf_moe.data.pictures.vision import Vision
from hf_moe.data.rows import Facts, digest_of, holding_warnings, make_rows, store_rows
from hf_moe.data.settings import DataSettings, row_length
from hf_moe.data.sources import Source, UnexpectedPicture, open_splits, pick_split
from hf_moe.data.tokens import IGNORED
from hf_moe.storage.processors import has_vision_tower

logger = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.05
_WRITTEN_AT_ONCE = 250_000  # tokens
_CANDIDATES, _TEXT_PROMPT = 16, 32  # the rows among which an example is chosen; the tokens of a prompt cut from text
_LABELLED_TEXT = RowFormat()
_BEGAN_AS_TEXT = "the stream began as text. Move a row with a picture to its start, or turn off dataset_streaming."

ProcessorLoader = Callable[[], ProcessorMixin]
"""Returns the model's processor, or raises a ValueError that completes "The row has a picture, but ..."."""


class Counts(NamedTuple):
    """How many rows a split has, and how many tokens they hold."""

    rows: int
    tokens: int
    learned_tokens: int


@dataclass(frozen=True)
class Data:
    """A run's data.

    Attributes:
        train: The rows to train on.
        held_out: The rows to evaluate on.
        counts: The size of `train`; None for a stream, whose size is not known.
        fingerprint: Changes when the records or their chat template do, and not with a file's path or date.
            Of a stream it covers the first records and the files' sizes.
        end_ids: The tokens with which the model learns to end its turn in a chat.
        tokenizer: The tokenizer that made the rows.
        largest_id: The highest token id in them.
        packed: What shares rows: "examples" if completions or chats do, else "documents" or None.
        longest_row: The most tokens in a row, over all its sequences. Of a stream, only the first rows count.
        longest_sequence: The most tokens in one sequence, likewise.
        format: What a row holds.
        vision: What turns the rows' pictures into the model's inputs, if they have any.
        picture_count: How many pictures `train` has, unless it is a stream.
    """

    train: datasets.Dataset | datasets.IterableDataset
    held_out: datasets.Dataset
    counts: Counts | None
    fingerprint: str
    end_ids: list[int]
    tokenizer: PreTrainedTokenizerBase
    largest_id: int
    packed: Literal["examples", "documents"] | None
    longest_row: int
    longest_sequence: int
    format: RowFormat = _LABELLED_TEXT
    vision: Vision | None = None
    picture_count: int | None = None

    def fit(self, model: PreTrainedModel) -> None:
        """Check that `model` reads every token and picture of the data, and have it stop where its turn ends."""
        if self.vision is not None and not has_vision_tower(model.config):
            raise ValueError(f"the data has pictures, but {model.name_or_path} reads only text. Choose another model.")
        if self.largest_id >= (size := len(model.get_input_embeddings().weight)):
            raise ValueError(
                f"the data has the token {self.tokenizer.convert_ids_to_tokens(self.largest_id)!r}, number "
                f"{self.largest_id:,}, but the model embeds only {size:,}. Save it after resize_token_embeddings."
            )
        if not model.can_generate():
            return
        stops = model.generation_config.eos_token_id
        stops = [] if stops is None else [stops] if isinstance(stops, int) else list(stops)
        if new := [token for token in self.end_ids if token not in stops]:
            model.generation_config.eos_token_id = stops + new

    def ready(self, *models: PreTrainedModel) -> Collator:
        """Fit the `models` to this data, have them keep packed examples apart, and return the collator."""
        for model in models:
            self.fit(model)
        obstacles = [keep_apart(model) for model in models]
        obstacle = next(filter(None, obstacles), None)
        if obstacle and self.packed == "examples":
            raise ValueError(f"packed examples would see each other, since {obstacle}. Set packing: false.")
        if obstacle and self.packed:
            logger.warning(f"Documents in one row see each other, since {obstacle}. To part them, set packing: false.")
        return self.with_pictures(partial(collate, apart=not obstacle))

    def with_pictures(self, collator: Collator) -> Collator:
        """Return a `collator` of the rows' tokens as one that also gives their pictures, if they have any."""
        return collator if self.vision is None else PictureCollator(collator, self.vision)

    def abridge(self, text: str) -> str:
        """Return the decoded `text` of some tokens, with those of each picture counted and not written out."""
        return text if self.vision is None else self.vision.abridge(text)

    def examples(self, count: int = 3, mark: Callable[[str], str] = "⟦{}⟧".format) -> list[str]:
        """Return the first `count` training rows as text, with `mark` applied to each stretch of learned tokens."""

        def text(heading: str, sequence: Row) -> str:
            return f"[{heading}]\n" * bool(heading) + self.abridge(_marked(sequence, self.tokenizer, mark))

        rows = (self.format.sequences(row) for row in itertools.islice(self.train, count))
        return ["\n".join(itertools.starmap(text, sequences.items())) for sequences in rows]

    def held_out_example(self) -> tuple[list[int], list[int]]:
        """Return the token ids of a short held-out prompt and of its answer. Plain text is cut in two."""
        return self._prompt_and_answer_of(self._example_row())

    def held_out_example_inputs(self) -> dict[str, torch.Tensor]:
        """Return what a model needs beside the prompt of `held_out_example`, which is nothing but for pictures."""
        if self.vision is None:
            return {}
        prompt, _ = self._prompt_and_answer_of(row := self._example_row())
        return self.vision.inputs(torch.tensor([prompt]), [stored_pictures(row, within=len(prompt))])

    def _example_row(self) -> Row:
        rows = itertools.islice(self.held_out, _CANDIDATES)
        return min(rows, key=lambda row: (not row.get("pictures"), len(self._prompt_and_answer_of(row)[0])))

    def _prompt_and_answer_of(self, row: Row) -> tuple[list[int], list[int]]:
        return _prompt_and_answer(next(iter(self.format.sequences(row).values())))


def open_sources(settings: DataSettings, format: RowFormat = _LABELLED_TEXT) -> tuple[Source, Source | None]:
    """Return the source that `settings` name to train on, and the one to evaluate on if there is a separate one."""
    columns = format.columns(
        settings.dataset_text_field,
        settings.dataset_prompt_field,
        settings.dataset_completion_field,
        settings.dataset_image_field,
    )
    open_ = partial(
        open_splits, columns=columns, encoding=settings.dataset_encoding, streaming=settings.dataset_streaming
    )
    splits = open_(settings.dataset_name, config=settings.dataset_config)
    train = pick_split(splits, settings.dataset_train_split, "dataset_train_split")
    if settings.eval_dataset_name:
        splits = open_(settings.eval_dataset_name)
    if settings.dataset_test_split:
        return train, pick_split(splits, settings.dataset_test_split, "dataset_test_split")
    usual = ["validation", "test", *(splits if settings.eval_dataset_name else ())]
    return train, next((splits[name] for name in usual if splits.get(name, train) is not train), None)


def prepare(
    train: Source,
    held_out: Source | None,
    tokenizer: PreTrainedTokenizerBase,
    settings: DataSettings,
    max_length: int,
    seed: int = 0,
    format: RowFormat = _LABELLED_TEXT,
    load_processor: ProcessorLoader | None = None,
) -> Data:
    """Tokenize the sources, lay their examples out in rows, and hold some out.

    Args:
        train: The source to train on.
        held_out: The one to evaluate on. Without it, rows are taken out of `train`: the same ones for every `seed`.
        tokenizer: The model's tokenizer. If the data has chats and it has no template, it is given a plain one.
        settings: The recipe's keys about data.
        max_length: The most tokens in an example, from `longest_example`. A longer one is cut if `settings` have a
            `max_length`, and refused if not.
        seed: Seeds the order of a stream.
        format: The rows to make. The sources must have been opened with it.
        load_processor: Called if the data has a picture. Without it, a picture is refused.
    """
    make = partial(_training_data, seed=seed, format=format)
    return _with_any_pictures(make, [train, held_out], Encoding(tokenizer, settings, max_length), load_processor)


def evaluation_data(
    settings: DataSettings,
    tokenizer: PreTrainedTokenizerBase,
    max_length: int,
    load_processor: ProcessorLoader | None = None,
    most_rows: int | None = None,
) -> Data:
    """Return the rows of `settings.dataset_name`, or the first `most_rows`, as held-out rows.

    The other arguments are those of `prepare`. Of a data set with several splits, this takes the one that a run would
    evaluate on.
    """
    train, held_out = open_sources(settings)
    make = partial(_evaluation_data, most_rows=most_rows)
    return _with_any_pictures(make, [held_out or train], Encoding(tokenizer, settings, max_length), load_processor)


def _with_any_pictures(
    make: Callable[..., Data], sources: list[Source | None], encoding: Encoding, load_processor: ProcessorLoader | None
) -> Data:
    """Return `make(*sources, encoding)`. The sources are read as text, and anew as soon as that meets a picture.

    So text never waits for a processor or needs one, and all rows of data with pictures are laid out in one way.
    """
    settings, tokenizer = encoding.settings, encoding.tokenizer
    warnings: list[str] = []
    try:
        with holding_warnings(warnings):
            data = make(*sources, encoding)
    except UnexpectedPicture as found:
        if load_processor is None:
            raise
        warnings.clear()  # They will come again.
        where = found.where
    else:
        if settings.dataset_image_field:
            raise ValueError(f"no row has a picture in dataset_image_field={settings.dataset_image_field!r}. Mend it.")
        return data
    finally:
        for warning in warnings:
            logger.warning(warning)

    if settings.packing:
        raise UnexpectedPicture(where, "such rows cannot be packed. Remove packing.")
    try:
        vision = Vision(load_processor(), settings.max_image_pixels)
    except ValueError as error:
        raise UnexpectedPicture(where, str(error)) from error
    vision.lend_template(tokenizer)
    # A batch of packed rows states its positions, and with pictures the model must work those out itself.
    unpacked = dataclasses.replace(settings, packing=False)
    sources = [source and source.with_pictures(settings.dataset_fetch_images) for source in sources]
    return make(*sources, dataclasses.replace(encoding, settings=unpacked, vision=vision))


def _training_data(train: Source, held_out: Source | None, encoding: Encoding, seed: int, format: RowFormat) -> Data:
    tokenizer, settings, vision = encoding.tokenizer, encoding.settings, encoding.vision
    max_length = encoding.max_length
    rows = partial(make_rows, format, encoding)  # not a closure: loader workers may be spawned
    length, features = row_length(settings, max_length), _features(format, vision)
    most, facts, held_out_facts = settings.max_eval_samples, Facts(), Facts()

    def require(found: int, needed: int, source: Source) -> None:
        if found < needed:
            raise ValueError(
                f"{source.name} gives {found} row(s) with something to learn, and a run needs {needed}. Add data, or "
                f"for plain text set a row_length below {length}. If prompts fill max_length, raise that."
            )

    def share_of(total: int) -> int:
        require(total, 1 if held_out else 2, train)
        return 0 if held_out else min(math.ceil(HELD_OUT_SHARE * total), most)

    if held_out:
        evaluation = list(rows(held_out, stop=most, facts=held_out_facts))
        require(len(evaluation), 1, held_out)
    if settings.dataset_streaming:
        head = list(rows(train, stop=most if held_out else math.ceil(most / HELD_OUT_SHARE), facts=facts))
        taken, counts = head[: share_of(len(head))], None
        train = dataclasses.replace(train, picture_obstacle=_BEGAN_AS_TEXT)
        # After IterableDataset.skip, some releases of `datasets` cannot reshuffle for a second epoch.
        dataset = datasets.IterableDataset.from_generator(partial(rows, train, len(taken)), features).shuffle(seed)
    else:
        key = train.version, tokenizer, max_length, length, settings.max_length, settings.packing, repr(format)
        sizes = vision and (vision.version, settings.max_image_pixels)
        dataset, facts = store_rows(partial(rows, train), features, (key, sizes), max(_WRITTEN_AT_ONCE // length, 1))
        count = share_of(facts.rows)
        order = np.random.default_rng(0).permutation(facts.rows) if count else range(facts.rows)
        taken = list(dataset.select(order[:count], keep_in_memory=True))
        dataset = dataset.select(order[count:], keep_in_memory=True)
        sequences = [sequence for row in taken for sequence in format.sequences(row).values()]
        tokens = facts.tokens - sum(len(sequence["input_ids"]) for sequence in sequences)
        counts = Counts(len(dataset), tokens, facts.learned_tokens - sum(map(count_learned, sequences)))

    has_chats = facts.has_chats or held_out_facts.has_chats
    if has_chats:
        _ensure_template(tokenizer)
    unread = train.size if settings.dataset_streaming else None
    taken_pictures = sum(len(row.get("pictures", ())) for row in taken)
    return Data(
        train=dataset,
        held_out=datasets.Dataset.from_list(evaluation if held_out else taken, features),
        counts=counts,
        fingerprint=digest_of([facts.digest, unread, held_out_facts.digest, has_chats and tokenizer.chat_template]),
        format=format,
        picture_count=counts and facts.pictures - taken_pictures,
        **_summary(encoding, facts, held_out_facts),
    )


def _evaluation_data(source: Source, encoding: Encoding, most_rows: int | None) -> Data:
    facts = Facts()
    rows = list(make_rows(_LABELLED_TEXT, encoding, source, stop=most_rows, facts=facts))
    if not rows:
        raise ValueError(f"{source.name} gives no row with something to learn. If prompts fill max_length, raise that.")
    if facts.has_chats:
        _ensure_template(encoding.tokenizer)
    dataset = datasets.Dataset.from_list(rows, _features(_LABELLED_TEXT, encoding.vision))
    counts = Counts(facts.rows, facts.tokens, facts.learned_tokens)
    return Data(dataset, dataset, counts, facts.digest, picture_count=facts.pictures, **_summary(encoding, facts))


def _features(format: RowFormat, vision: Vision | None) -> datasets.Features:
    return datasets.Features({**format.features, **({} if vision is None else {"pictures": STORED_PICTURES})})


def _summary(encoding: Encoding, *sources: Facts) -> dict[str, Any]:
    """Return the fields of `Data` that training and evaluation fill alike. The first of the `sources` is trained on."""
    highest = ("largest_id", "longest_row", "longest_sequence")
    return {name: max(getattr(facts, name) for facts in sources) for name in highest} | {
        "end_ids": sources[0].end_ids,
        "tokenizer": encoding.tokenizer,
        "vision": encoding.vision,
        "packed": _what_is_packed(encoding.settings, *sources),
    }


def _ensure_template(tokenizer: PreTrainedTokenizerBase) -> None:
    if tokenizer.chat_template is None:
        logger.warning("The tokenizer has no chat template, so it is given a plain one: 'User: ...\\nAssistant: ...'.")
        tokenizer.chat_template = PLAIN_CHAT_TEMPLATE


def _what_is_packed(settings: DataSettings, *sources: Facts) -> Literal["examples", "documents"] | None:
    if not any(facts.has_packed_rows for facts in sources):
        return None
    return "examples" if settings.packing and any(facts.has_prompts for facts in sources) else "documents"


def _prompt_and_answer(row: Row) -> tuple[list[int], list[int]]:
    ids, labels = row["input_ids"], row["labels"]
    start = next((place for place, label in enumerate(labels) if label != IGNORED), len(labels))
    stop = next((place for place in range(start, len(labels)) if labels[place] == IGNORED), len(labels))
    if start == 1:  # there is no prompt
        start = max(min(_TEXT_PROMPT, stop // 2), 1)
    return ids[:start], ids[start:stop]


def _marked(row: Row, tokenizer: PreTrainedTokenizerBase, mark: Callable[[str], str]) -> str:
    # Each stretch is decoded with all before it, as some tokenizers drop the space that opens a text.
    text, shown, end = "", 0, 0
    for is_learned, labels in itertools.groupby(row["labels"], lambda label: label != IGNORED):
        end += len(list(labels))
        stretch = tokenizer.decode(row["input_ids"][:end], clean_up_tokenization_spaces=False).rstrip("\ufffd")[shown:]
        text, shown = text + (mark(stretch) if is_learned else stretch), shown + len(stretch)
    return text
