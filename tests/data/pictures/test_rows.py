"""Chats with pictures, in each usual form and format, give the batches that the model's own processor gives."""

import base64
import csv
import json
import shutil
import threading
from functools import cache, partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import datasets
import pytest
import torch
from PIL import Image
from pyarrow import parquet
from transformers import AutoModelForImageTextToText, AutoTokenizer

from hf_moe.data import sources
from hf_moe.data.formats.base import RowFormat
from hf_moe.data.formats.preferences import Preferences
from hf_moe.data.packing import collate
from hf_moe.data.pictures import batches, opening
from hf_moe.data.pictures.batches import stored_pictures
from hf_moe.data.prepare import open_sources, prepare
from hf_moe.data.settings import DataSettings
from hf_moe.data.tokens import IGNORED
from tests.data.chats import NO_TOOLS, answer, user, write_rows
from tests.helpers import slow_but
from tests.picture_models import FAMILIES, QUESTION, asking, paint, processor_of, save_model, template
from tests.prepare.unpadding.test_padded_batches import loss_and_gradients

RED = answer("red")
GOOD = {"messages": [asking("red.png"), RED]}
PICTURE = "<|vision_start|>[4 × <|image_pad|>]<|vision_end|>"
ASKED = f"<|im_start|>user\n{PICTURE}{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
SHOWN = f"{ASKED}⟦red<|im_end|>⟧\n"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Gives the folder of a family's model, and its processor."""

    @cache
    def saved(family):
        save_model(family, folder := tmp_path_factory.mktemp(family))
        return folder, processor_of(folder)

    return saved


@pytest.fixture
def read(models, tmp_path, monkeypatch):
    """Prepares rows, or a file, from the folder `data`, where a red and a blue picture lie."""
    monkeypatch.chdir(tmp_path)
    paint("data/red.png")
    paint("data/blue.jpg", "blue", (16, 8))

    def read(*rows, name="data/rows.jsonl", family="qwen3_vl_moe", format=None, chat_template=None, **settings):
        if rows:
            write_rows(Path(name), *rows)
        (folder, processor), format = models(family), format or RowFormat()
        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokenizer.chat_template = chat_template or tokenizer.chat_template
        settings = DataSettings(name, eval_dataset_name=name, **settings)
        opened = open_sources(settings, format)
        return prepare(*opened, tokenizer, settings, settings.max_length or 512, 0, format, lambda: processor)

    return read


def content(name="red.png"):
    return Path("data", name).read_bytes()


def shows_red(data, expected=SHOWN):
    (picture,) = stored_pictures(next(iter(data.train)))
    return data.examples() == [expected] and opening.read_pixels(picture).getpixel((0, 0)) == (220, 30, 30)


def text(words):
    return {"type": "text", "text": words}


def image(name):
    return {"type": "image", "image": name}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_is_the_processors_own_with_labels_on_the_answers(read, models, family):
    chats = [
        [user([text("This: "), image("red.png"), text(" or "), image("blue.jpg")]), answer("both")],
        [user("Hello"), answer("Hi")],
        [asking("blue.jpg"), answer("blue"), user([image("red.png")]), RED],
    ]
    data = read(*({"messages": chat} for chat in chats), family=family)
    batch = data.with_pictures(collate)(list(data.train))

    processor = models(family)[1]
    red, blue = Image.open("data/red.png"), Image.open("data/blue.jpg")
    texts = processor.apply_chat_template(chats)
    expected = processor(images=[[red, blue], [], [blue, red]], text=texts, padding=True, return_tensors="pt")
    expected["input_ids"] *= expected["attention_mask"]  # The padding's token is ours to choose.
    labels = batch.pop("labels")
    assert "mm_token_type_ids" in batch
    torch.testing.assert_close(batch, dict(expected), atol=0, rtol=0)
    learned = [data.tokenizer.decode(row[row != IGNORED], skip_special_tokens=True).strip() for row in labels]
    assert learned == ["both", "Hi", "bluered"]
    assert (data.picture_count, data.longest_sequence) == (4, labels.shape[1])


@pytest.mark.parametrize("family", slow_but(FAMILIES, "gemma4"))
def test_among_ranks_a_batch_of_text_runs_the_tower_and_learns_the_same(read, models, family, monkeypatch):
    data = read(GOOD, {"messages": [user("Hello"), answer("Hi")]}, {"messages": [user("So?"), RED]}, family=family)
    model, rows = AutoModelForImageTextToText.from_pretrained(models(family)[0]), list(data.train)[1:]
    expected = loss_and_gradients(model, data.with_pictures(collate)(rows))
    unused = [weight for weight in model.parameters() if weight.grad is None]

    monkeypatch.setattr(batches, "distributed", SimpleNamespace(is_initialized=lambda: True, get_world_size=lambda: 2))
    loss, gradients = loss_and_gradients(model, data.with_pictures(collate)(rows))
    assert unused and not any(weight.grad.any() for weight in unused)
    torch.testing.assert_close((loss, gradients.norm()), (expected[0], expected[1].norm()), atol=0, rtol=1e-4)


def with_part(part):
    return {"messages": [user([part, text(QUESTION)]), RED]}


def test_each_form_of_a_row_is_read(read):
    encoded = base64.b64encode(content()).decode()
    url, plain = f"data:image/png;base64,{encoded}", [user(QUESTION), RED]
    shutil.copy("data/red.png", paint("data/my shots/[1] caf\u00e9.png"))
    forms = [
        GOOD,
        *(with_part({"type": "image", key: "red.png"}) for key in ("path", "url")),
        with_part({"image": "red.png"}),
        with_part({"type": "image", "base64": encoded}),
        with_part({"type": "image_url", "image_url": {"url": url, "detail": "auto"}}),
        with_part({"type": "input_image", "image_url": url}),
        with_part({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}}),
        with_part({"type": "image", "text": None, "index": 0}) | {"images": ["red.png"]},
        {"messages": [user(QUESTION) | {"images": [encoded]}, RED]},
        {"messages": plain, "images": ["red.png"], "image": None, "image_id": 7},
        {"messages": plain, "Image ": " red.png "},
        {"messages": plain, "image": {"path": "red.png", "bytes": None}},
        {"messages": plain, "image": Path("data/red.png").absolute().as_uri()},
        {"messages": plain, "image": "my shots\\[1] cafe\u0301.png"},
        {"conversations": [{"from": "human", "value": f"<image>{QUESTION}"}, RED], "image": "../data/red.png"},
        {"prompt": QUESTION, "completion": "red", "image": "red.png"},
        {"instruction": QUESTION, "output": "red", "images": '["red.png"]'},
    ]
    data = read(*forms)
    assert data.examples(len(forms)) == [SHOWN] * len(forms)
    assert len({picture.digest for row in data.train for picture in stored_pictures(row)}) == 1


def test_a_named_column_is_taken_and_other_media_are_then_passed_over(read):
    row = {"prompt": QUESTION, "completion": "red", "file_name": "red.png", "image": "blue.jpg", "image_id": 7}
    assert shows_red(read(row, dataset_image_field="file_name"))
    with pytest.raises(ValueError, match="line 1: the row has 'file_name', .* dataset_image_field"):
        read(row)
    with pytest.raises(ValueError, match="no row has a picture in dataset_image_field='foto'"):
        read({"prompt": QUESTION, "completion": "red"}, dataset_image_field="foto")


@pytest.mark.parametrize("name", ["rows.csv", "rows.json", "bytes.parquet", "paths.parquet", "saved", "."])
def test_each_format_is_read(read, name):
    row, path = {"prompt": QUESTION, "completion": "red", "image": "red.png"}, Path("data", name)
    stored = {"bytes": None, "path": "red.png"} if "paths" in name else {"bytes": content(), "path": "elsewhere.png"}
    table = datasets.Dataset.from_list([row | {"image": stored}]).cast_column("image", datasets.Image(decode=False))
    if name == "rows.csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([row, row.values()])
    elif name == "saved":
        table.cast_column("image", datasets.Image()).save_to_disk(path)
    elif name.endswith(".parquet"):
        parquet.write_table(table.data.table, path)
    else:
        Path("data/rows.json").write_text(json.dumps([row], indent=2))
    assert shows_red(read(name=str(path)))
    assert shows_red(read(name=str(path), dataset_streaming=True, max_eval_samples=1))


PLAIN = {"messages": [user(QUESTION), RED]}
REFUSED = {
    "'gone.png' is missing: there is no file .*data/gone.png": PLAIN | {"image": "gone.png"},
    "'rows.jsonl' is not a PNG": PLAIN | {"image": "rows.jsonl"},
    "'half.png' is damaged": PLAIN | {"image": "half.png"},
    "not complete base64": PLAIN | {"image": "data:image/png;base64,iVBOR"},
    "kind of URL": PLAIN | {"image": "s3://bucket/red.png"},
    "refuses a picture of 3,000 × 2": PLAIN | {"image": "line.png"},
    "is a path, a URL or a file's bytes": PLAIN | {"image": 7},
    "needs a 'path'": PLAIN | {"image": {"name": "red.png"}},
    "are not JSON": PLAIN | {"images": "['red.png']"},
    "both 'images' and 'image'": PLAIN | {"images": ["red.png"], "image": "blue.jpg"},
    "both in its messages and in a column": GOOD | {"image": "blue.jpg"},
    r"1 place\(s\) for a picture, but the row has 0": {"messages": [asking(), RED]},
    r"1 place\(s\) for a picture, but the row has 2": {"messages": [asking(), RED], "images": ["red.png"] * 2},
    r"2 place\(s\)": {"messages": [user("<image><image>"), RED], "image": ""},
    "an assistant's turn has a picture": {"messages": [user("Draw."), answer([image("red.png")])]},
    "has 'max_pixels'": with_part(image("red.png") | {"max_pixels": 64}),
    "holds <.image_pad.>": {"messages": [user("<|image_pad|>"), RED]},
    "holds <.video_pad.>": {"messages": [asking("red.png", "<|video_pad|>"), RED]},
    "which is no character": {"messages": [asking("red.png", "\ufdd0"), RED]},
    "the chat template leaves out a picture": {
        "messages": [{"role": "system", "content": [image("red.png"), text("Hm.")]}, *PLAIN["messages"]]
    },
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_picture_is_named_with_its_line(read, message):
    Path("data/half.png").write_bytes(content()[:45])
    paint("data/line.png", size=(3000, 2))
    with pytest.raises(ValueError, match=f"^data/rows.jsonl, line 2: .*{message}"):
        read(GOOD, REFUSED[message])


@pytest.fixture
def server(read, monkeypatch):
    """The address at which the folder `data` is served on this machine, and the paths that have been asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory="data")) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}", asked
        http.shutdown()


def test_a_url_is_fetched_only_if_asked(read, server, monkeypatch):
    address, asked = server
    with pytest.raises(ValueError, match="line 1: .* not fetched unasked. Set dataset_fetch_images"):
        read(PLAIN | {"image": f"{address}/red.png"})
    assert not asked
    data = read(dataset_fetch_images=True)
    asked.clear()
    assert shows_red(data) and not asked  # The rows hold what was fetched.

    with pytest.raises(ValueError, match="line 1: .*answered 404"):
        read(PLAIN | {"image": f"{address}/gone.png"}, dataset_fetch_images=True)
    monkeypatch.setattr(opening, "MOST_FETCHED_BYTES", 10)
    with pytest.raises(ValueError, match="line 1: .*over 10 bytes"):
        read(PLAIN | {"image": f"{address}/red.png"}, dataset_fetch_images=True)


def test_a_data_set_on_the_hub_cannot_name_this_machines_pictures(read, monkeypatch):
    row = {"prompt": QUESTION, "completion": "red", "image": str(Path("data/red.png").absolute())}
    monkeypatch.setattr(sources, "_from_hub", lambda *_: {"train": datasets.Dataset.from_list([row])})
    with pytest.raises(ValueError, match="row 1: .* no file of this data set"):
        read(name="someone/pictures")
    monkeypatch.setattr(opening, "HF_HUB_CACHE", "data")
    assert shows_red(read(name="someone/pictures"))


def test_a_changed_picture_is_new_data_and_a_moved_one_is_not(read):
    first = read(GOOD)
    shutil.copytree("data", "moved")
    assert read(name="moved/rows.jsonl").fingerprint == first.fingerprint

    write_rows(Path("data/rows.jsonl"), GOOD, GOOD)
    settings = DataSettings("data/rows.jsonl")  # without held-out data, which is read anew each time

    def prepared():
        return prepare(*open_sources(settings), first.tokenizer, settings, 512, load_processor=lambda: processor)

    processor = first.vision.processor
    before = prepared()
    paint("data/red.png", "green", (16, 16))
    assert prepared().fingerprint != before.fingerprint and "[16 × " in prepared().examples()[0]
    with pytest.raises(ValueError, match="red.png' has changed since the run began"):
        before.with_pictures(collate)(list(before.train))
    Path("data/red.png").unlink()
    with pytest.raises(ValueError, match="line 1: .* is missing"):
        prepared()


def test_no_cut_falls_within_a_picture(read):
    row = {"messages": [asking("red.png"), RED, asking("blue.jpg"), answer("blue")]}
    whole = read(row)
    ids, (first, second) = whole.train[0]["input_ids"], whole.train[0]["pictures"]
    pad = whole.vision.processor.image_token_id
    for length in (second["start"], second["start"] + 1, second["start"] + 7, second["start"] + 8):
        (cut,) = read(row, max_length=length).train
        is_whole = length == second["start"] + 8
        assert cut["input_ids"] == ids[: length if is_whole else second["start"]]
        assert (cut["input_ids"].count(pad), len(cut["pictures"])) == ((12, 2) if is_whole else (4, 1))
    with pytest.raises(ValueError, match="gives 0 row"):
        read(row, max_length=first["start"] + 2)


def test_max_image_pixels_scales_down_only_what_is_larger(read):
    paint("data/large.png", size=(64, 64))
    data = read(GOOD, {"messages": [asking("large.png"), RED]}, max_image_pixels=144)
    assert data.with_pictures(collate)(list(data.train))["image_grid_thw"].tolist() == [[1, 4, 4], [1, 6, 6]]
    assert "[9 × " in data.examples()[1]


def test_beside_pictures_nothing_is_packed_and_each_warning_comes_once(read, caplog):
    write_rows(Path("data/rows.jsonl"), {"text": "a", "system": "Hm."}, {"text": "b"}, {"text": ""}, GOOD, GOOD)
    settings, processor = DataSettings("data/rows.jsonl"), read(GOOD, name="data/one.jsonl").vision.processor
    data = prepare(*open_sources(settings), processor.tokenizer, settings, 512, load_processor=lambda: processor)
    assert data.packed is None and len(data.train) + len(data.held_out) == 4
    assert [("is not used" in line, "1 of 5" in line) for line in caplog.messages] == [(True, False), (False, True)]
    with pytest.raises(ValueError, match="line 1: .* cannot be packed"):
        read(GOOD, packing=True)


def test_a_stream_that_began_as_text_names_its_first_picture(read):
    data = read(*[PLAIN] * 100, GOOD, dataset_streaming=True, max_eval_samples=1)
    with pytest.raises(ValueError, match="line 101: .* the stream began as text"):
        list(data.train)


def test_a_template_for_text_gives_way_to_the_processors(read):
    assert shows_red(read(GOOD, chat_template=NO_TOOLS))


def test_a_template_that_takes_only_parts_serves_all_turns(read):
    only_parts = template("smolvlm").replace("<image>", "<|image_pad|>").replace("<end_of_utterance>", "<|im_end|>")
    assert read(GOOD, PLAIN, chat_template=only_parts).examples() == [
        f"<|im_start|>User:[4 × <|image_pad|>]{QUESTION}<|im_end|>\nAssistant:⟦ red<|im_end|>⟧\n",
        f"<|im_start|>User: {QUESTION}<|im_end|>\nAssistant:⟦ red<|im_end|>⟧\n",
    ]


def test_each_form_of_a_pair_is_read(read):
    yes, no = [RED], [answer("no")]
    forms = [
        {"prompt": [asking("red.png")], "chosen": yes, "rejected": no},
        {"prompt": QUESTION, "chosen": "red", "rejected": "no", "image": "red.png"},
        {"chosen": [asking(), *yes], "rejected": [asking(), *no], "images": ["red.png"]},
        {"prompt": QUESTION, "chosen": [asking("red.png"), *yes], "rejected": [asking("red.png"), *no]},
        {"prompt": [asking("red.png")], "chosen": [user(QUESTION), *yes], "rejected": [user(QUESTION), *no]},
    ]
    data = read(*forms, format=Preferences())
    assert data.examples(5) == [f"[chosen]\n{ASKED}⟦red<|im_end|>\n⟧\n[rejected]\n{ASKED}⟦no<|im_end|>\n⟧"] * 5
    assert [len(row["pictures"]) for row in data.train] == [1] * 5
    with pytest.raises(ValueError, match="line 1: a picture follows the start of an answer"):
        read(forms[0] | {"chosen": [RED, asking("blue.jpg"), RED]}, format=Preferences())
