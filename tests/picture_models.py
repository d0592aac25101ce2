"""Tiny vision-language MoEs with their processors and their published chat templates, and chats about colours."""

import json
import random
from importlib import resources
from pathlib import Path

import pytest
from PIL import Image
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast

from hf_moe.storage.processors import load_processor
from tests.data.chats import answer, user, write_rows
from tests.helpers import tiny_tokenizer
from tests.stock_vision_models import tiny_vision_model

FAMILIES = ["qwen3_vl_moe", "qwen3_5_moe", "gemma4"]
COLOURS = {"red": (220, 30, 30), "green": (30, 200, 40), "blue": (30, 40, 220)}
QUESTION = "Colour?"

_TEMPLATES = {"qwen3_vl_moe": "qwen3_vl", "qwen3_5_moe": "qwen3_5_nothink", "gemma4": "gemma4"}
_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_GEMMA_TOKENS = {
    **{f"{name}_token": f"<|{name}|>" for name in ("image", "video", "audio")},
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
}
_TURN_TOKENS = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<|turn>", "<turn|>", "<|tool_response>"]
_QWEN_PROCESSOR = {
    "processor_class": "Qwen3VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "patch_size": 2,
    "merge_size": 2,
    "temporal_patch_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "size": {"shortest_edge": 16, "longest_edge": 256},
}
_GEMMA_PROCESSOR = {
    "processor_class": "Gemma4Processor",
    "image_processor": {
        "image_processor_type": "Gemma4ImageProcessor",
        "patch_size": 2,
        "pooling_kernel_size": 2,
        "max_soft_tokens": 70,
    },
    "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
    "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
}


def template(name):
    return (resources.files("trl") / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def save_model(family, folder="moe", **text_fields):
    """Save a model as its family is published, with a tokenizer and a processor, and return it."""
    is_gemma = family == "gemma4"
    if is_gemma:  # Under the lowest release of Transformers this needs torchvision.
        pytest.importorskip("transformers.models.gemma4.processing_gemma4")
    named = _GEMMA_TOKENS if is_gemma else _QWEN_TOKENS
    backend = tiny_tokenizer().backend_tokenizer
    backend.add_special_tokens([*named.values(), *_TURN_TOKENS])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<eos>",
        eos_token="<eos>",
        pad_token="<pad>",
        extra_special_tokens=named,
        chat_template=template(_TEMPLATES[family]),
        model_input_names=["input_ids", "attention_mask"],
    )
    fields = {"vocab_size": len(tokenizer), "hidden_size": 32, "max_position_embeddings": 512}
    if is_gemma:
        fields |= {"use_bidirectional_attention": "vision", "vocab_size_per_layer_input": len(tokenizer)}
    if family == "qwen3_5_moe":
        fields["layer_types"] = ["linear_attention", "full_attention"]
    tower = {"pooling_kernel_size": 2, "position_embedding_size": 32} if is_gemma else {}
    model = tiny_vision_model(family, tower, **fields | text_fields)
    for name, weight in model.named_parameters() if is_gemma else ():
        # These start at 1. The pixels would not show beside the one, and the other makes attention blow up rounding.
        weight.data *= 0.001 if "position_embedding_table" in name else 0.3 if "q_norm" in name else 1
    for name, token in named.items():
        setattr(model.config, f"{name}_id", tokenizer.convert_tokens_to_ids(token))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    of_qwen = {"preprocessor": _QWEN_PROCESSOR, "video_preprocessor": {"video_processor_type": "Qwen3VLVideoProcessor"}}
    for file, settings in ({"processor": _GEMMA_PROCESSOR} if is_gemma else of_qwen).items():
        Path(folder, f"{file}_config.json").write_text(json.dumps(settings))
    return model


def processor_of(folder="moe"):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    processor = load_processor(AutoConfig.from_pretrained(folder), tokenizer, str(folder))
    processor.chat_template = tokenizer.chat_template
    return processor


def paint(path, colour="red", size=(8, 8), seed=None):
    """Save a picture of one colour. With a `seed`, its shade and its size vary."""
    values = COLOURS[colour]
    if seed is not None:
        draw = random.Random(seed)
        values, size = tuple(value + draw.randint(-25, 25) for value in values), draw.choices([8, 12, 16], k=2)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, values).save(path)
    return str(path)


def asking(picture=None, text=QUESTION):
    """The user's turn about a `picture`. Without one, it has an empty place."""
    return user([{"type": "image"} | ({"image": picture} if picture else {}), {"type": "text", "text": text}])


def write_chats(name="data/chats.jsonl", count=12, first=0, text_rows=(), pairs=False):
    """Write chats in which the assistant names a picture's colour, and return them. The `text_rows` have no picture."""
    rows, names = [], list(COLOURS)
    for number in range(first, first + count):
        colour, wrong = names[number % 3], names[(number + 1) % 3]
        paint(Path(name).parent / (picture := f"pictures/{number}.png"), colour, seed=number)
        prompt, pictures = ([user(f"Say {colour}.")], []) if number in text_rows else ([asking()], [picture])
        turns = {"prompt": prompt, "chosen": [answer(colour)], "rejected": [answer(f"{wrong}ish")]}
        rows.append((turns if pairs else {"messages": [*prompt, answer(colour)]}) | {"images": pictures})
    write_rows(Path(name), *rows)
    return rows
