"""A batch with pictures gives Transformers' loss and gradients, whether it runs as a row or keeps its padding."""

import copy

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from hf_moe import prepare_moe
from hf_moe.prepare.compiling import generation
from hf_moe.prepare.sites.blocks import Blocks
from tests.helpers import relative_error, slow_but
from tests.prepare.unpadding.test_padded_batches import assert_same, embedded_shapes, loss_and_gradients
from tests.stock_vision_models import tiny_vision_model

IMAGE = 200
ROWS = [[IMAGE] * 6 + [5, 6] + [IMAGE] * 4 + [7, 8, 9], [3, 4, 5], [1] + [IMAGE] * 2 + [2, 3]]
GRIDS = [[1, 4, 6], [1, 4, 4], [1, 4, 2]]
FIELDS = {"qwen3_vl_moe": {}, "qwen3_5_moe": {"layer_types": ["linear_attention", "full_attention"]}, "glm4v_moe": {}}


def text_inputs(rows, side="right"):
    ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side=side)
    mask = ids != 0
    labels = ids.where(mask & (ids != IMAGE) & (mask.cumsum(1) > 1), -100)
    return {
        "input_ids": ids,
        "attention_mask": mask.long(),
        "labels": labels,
        "mm_token_type_ids": (ids == IMAGE).long(),
    }


def on_grids(side="right"):
    grids = torch.tensor(GRIDS)
    return text_inputs(ROWS, side) | {"image_grid_thw": grids, "pixel_values": torch.randn(grids.prod(1).sum(), 24)}


def stock_model(name, tower_fields=(), **fields):
    model = tiny_vision_model(name, tower_fields, **fields).train()
    model.config.image_token_id = IMAGE
    return model


def shape_of_the_same_pass(stock, batch):
    model = prepare_moe(copy.deepcopy(stock))
    with embedded_shapes(model) as shapes:
        actual = loss_and_gradients(model, batch)
    assert_same(actual, loss_and_gradients(stock, batch))
    return shapes[0]


@pytest.mark.parametrize("side", slow_but(["right", "left"], "right"))
@pytest.mark.parametrize("name", FIELDS)
def test_with_multimodal_rope_the_pictures_share_a_row(name, side, monkeypatch):
    stock, tokens = stock_model(name, **FIELDS[name]), sum(map(len, ROWS))
    assert shape_of_the_same_pass(stock, on_grids(side)) == (1, tokens)

    monkeypatch.setattr(Blocks, "is_compiled", True)  # Such rows get fillers, which repeat their first tokens.
    monkeypatch.setattr(Blocks, "row_length", lambda self, tokens, width: tokens + 9)
    assert shape_of_the_same_pass(stock, on_grids(side)) == (1, tokens + 9)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FIELDS)
def test_on_the_kernels_too_the_pictures_share_a_row(name):
    stock, batch = stock_model(name, **FIELDS[name]).cuda(), {key: value.cuda() for key, value in on_grids().items()}
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert shape_of_the_same_pass(stock, batch) == (1, sum(map(len, ROWS)))


def test_a_picture_within_the_padding_keeps_it():
    batch = on_grids()
    batch["attention_mask"][2], batch["labels"][2] = torch.arange(15) < 1, -100
    assert shape_of_the_same_pass(stock_model("qwen3_vl_moe"), batch) == (3, 15)


@pytest.mark.parametrize("given", ["pixels", "token types"])
def test_gemmas_pictures_keep_their_mask(given):
    stock = stock_model("gemma4", {"pooling_kernel_size": 2}, use_bidirectional_attention="vision")
    batch = text_inputs([[IMAGE] * 4 + [5] * 12, [1] + [IMAGE] * 4 + [2, 3]])
    if given == "pixels":  # There are as many patches as positions, so they look like values for each token.
        places = torch.cartesian_prod(torch.arange(4), torch.arange(4)).expand(2, -1, -1)
        batch |= {"pixel_values": torch.rand(2, 16, 12), "image_position_ids": places}
    assert shape_of_the_same_pass(stock, batch) == (2, 16)
    assert shape_of_the_same_pass(stock, text_inputs([[4, 5, 6], [1, 2]])) == (1, 5)


def test_gemmas_pictures_keep_their_mask_in_compiled_generation(monkeypatch):
    monkeypatch.setattr(generation, "SERVED_DEVICES", ("cpu",))
    model = stock_model("gemma4", {"pooling_kernel_size": 2}, use_bidirectional_attention="vision").eval()
    places = torch.cartesian_prod(torch.arange(4), torch.arange(4))[None]
    prompt = text_inputs([[1] + [IMAGE] * 4 + [2, 3]]) | {"pixel_values": torch.rand(1, 16, 12)}
    prompt["image_position_ids"], scores = places, []
    del prompt["labels"]

    def note(_, logits):
        scores.append(logits.clone())
        return logits

    for each in (model, prepare_moe(copy.deepcopy(model), compile=True)):
        each.generate(**prompt, max_new_tokens=1, use_cache=True, logits_processor=[note])
    assert relative_error(*scores) < 1e-5
