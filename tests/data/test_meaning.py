"""What is learned from each way of writing an example."""

import json

import datasets
import pytest

from tests.data.chats import (
    CHATML,
    NO_TOOLS,
    THINK,
    TOOLS,
    answer,
    call,
    chat_tokenizer,
    marked,
    result,
    tokenized,
    user,
    write_rows,
)

METAL = [user("Name a metal."), answer("Tin.")]
SYSTEM = {"role": "system", "content": "Be brief."}
NORTH = '<call>tide {"pier": "north"}</call>'


def turn(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def taught(text):
    return f"<|im_start|>assistant\n⟦{text}<|im_end|>⟧\n"


ASKED = turn("user", "Name a metal.")
TIN = ASKED + taught("Tin.")
BRIEF = turn("system", "Be brief.") + TIN
CALLED = turn("user", "When?") + taught(NORTH)
ANSWERED = CALLED + turn("tool", "06:10") + taught("At 06:10.")
WITH_TOOLS = turn("system", f"Tools: {json.dumps(TOOLS)}") + TIN
CORRECTED = ASKED + turn("assistant", "Wood.") + turn("user", "No.") + taught("Tin.")


@pytest.fixture
def lesson(tmp_path):
    def learn(*rows, template=CHATML, path=None, **settings):
        tokenizer = chat_tokenizer(template)
        examples = tokenized(path or write_rows(tmp_path / "a.jsonl", *rows), tokenizer, **settings)
        return [marked(example, tokenizer) for example in examples]

    return learn


def sharegpt(**turns):
    return [{"from": speaker, "value": text} for speaker, text in turns.items()]


def corrected(**switch):
    return {"messages": [METAL[0], answer("Wood.", **switch), user("No."), METAL[1]]}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


NORTH_CALL = {"name": "tide", "arguments": '{"pier": "north"}'}
LESSONS = {
    "chat": ({"messages": METAL, "id": 7, "source": "a quiz"}, TIN),
    "chat-as-json": ({"messages": json.dumps(METAL)}, TIN),
    "parts": ({"messages": [user(parts("Name ", "a metal.")), answer(parts("Tin."))]}, TIN),
    **{
        f"parts-with-{name}": ({"messages": [METAL[0], answer([{"type": "text"} | part])]}, TIN)
        for name, part in {
            "value": {"value": "Tin."},
            "content": {"content": "Tin."},
            "capitals": {"type": "TEXT", "text": "Tin."},
            "null-text": {"text": None, "value": "Tin."},
            "nested-value": {"text": {"value": "Tin.", "annotations": []}},
        }.items()
    },
    "no-picture": ({"messages": METAL, "image_path": "", "images": [], "has_image": False, "topic": "PNG"}, TIN),
    "sharegpt": ({"conversations": sharegpt(system="Be brief.", human="Name a metal.", gpt="Tin.")}, BRIEF),
    "sharegpt-call": (
        {
            "conversations": sharegpt(
                human="When?", function_call=json.dumps(NORTH_CALL), observation="06:10", gpt="At 06:10."
            )
        },
        ANSWERED,
    ),
    "system-column": ({"system": "Be brief.", "messages": METAL}, BRIEF),
    "system-twice": ({"system": "Be brief.", "messages": [SYSTEM, *METAL]}, BRIEF),
    "system-empty": ({"system": "", "messages": METAL, "tools": None}, TIN),
    "system-and-pair": ({"system_prompt": "Be brief.", "prompt": "Name a metal.", "completion": "Tin."}, BRIEF),
    "alpaca": (
        {"instruction": "Plural?", "input": "goose", "output": "geese"},
        turn("user", "Plural?\n\ngoose") + taught("geese"),
    ),
    "alpaca-no-input": ({"instruction": "Name a metal.", "input": "", "output": "Tin."}, TIN),
    "alpaca-history": ({"history": [["Name a metal.", "Wood."]], "instruction": "No.", "output": "Tin."}, CORRECTED),
    "alpaca-by-pandas": ({"instruction": "Name a metal.", "input": float("nan"), "output": "Tin."}, TIN),
    "rendered": ({"instruction": "Go.", "output": "Tin.", "text": "Go. Tin."}, "⟦Go. Tin.<eos>⟧"),
    "dolly": ({"instruction": "Name a metal.", "context": "", "response": "Tin."}, TIN),
    "pair-of-turns": ({"prompt": corrected()["messages"][:3], "completion": METAL[1:]}, CORRECTED),
    "call": (
        {
            "messages": [
                user("When?"),
                answer(None, tool_calls=[call({"pier": "north"})]),
                result("06:10"),
                answer("At 06:10."),
            ]
        },
        ANSWERED,
    ),
    "arguments-as-json": ({"messages": [user("When?"), answer(None, tool_calls=[call('{"pier": "north"}')])]}, CALLED),
    "function-call": ({"messages": [user("When?"), answer(None, function_call=NORTH_CALL)]}, CALLED),
    "tools": ({"tools": TOOLS, "messages": METAL}, WITH_TOOLS),
    "tools-as-json": ({"tools": json.dumps(TOOLS), "messages": METAL}, WITH_TOOLS),
    "functions": ({"functions": [TOOLS[0]["function"]], "messages": METAL}, WITH_TOOLS),
    "weight-0": (corrected(weight=0), CORRECTED),
    "train-false": (corrected(train=False), CORRECTED),
    "masked": (corrected(masked=True), CORRECTED),
    "two-answers": (
        {"messages": [METAL[0], answer("Wood.", weight=0), METAL[1]]},
        ASKED + turn("assistant", "Wood.") + taught("Tin."),
    ),
    "quoted-answer": (
        {"messages": [user("assistant\nTin."), METAL[1]]},
        turn("user", "assistant\nTin.") + taught("Tin."),
    ),
    "completion": ({"prompt": "Ice is", "completion": " cold.", "label": True}, "Ice is⟦ cold.<eos>⟧"),
}


@pytest.mark.parametrize("name", LESSONS)
def test_a_row_teaches_what_it_says(lesson, name, caplog):
    row, expected = LESSONS[name]
    assert lesson(row) == [expected]
    assert not caplog.text


def test_alpacas_input_stays_when_its_columns_are_named(lesson):
    row, expected = LESSONS["alpaca"]
    assert lesson(row, dataset_prompt_field="instruction", dataset_completion_field="output") == [expected]


@pytest.mark.parametrize("name", ["a.parquet", "saved"])
def test_arrow_adds_no_arguments_to_a_call(lesson, tmp_path, name):
    rows = [
        {"messages": [user("When?"), answer(None, tool_calls=[call(given)])]}
        for given in ({"pier": "north"}, {"day": 3})
    ]
    dataset = datasets.Dataset.from_list(rows)
    (dataset.to_parquet if name.endswith("parquet") else dataset.save_to_disk)(tmp_path / name)
    assert lesson(path=tmp_path / name) == [CALLED, turn("user", "When?") + taught('<call>tide {"day": 3}</call>')]


@pytest.mark.parametrize(
    "thought",
    [
        answer("<think>It is Sn.</think>Tin."),
        answer("Tin.", reasoning_content="It is Sn."),
        answer("Tin.", thinking="It is Sn."),
        answer([{"type": "thinking", "thinking": "It is Sn."}, *parts("Tin.")]),
    ],
)
def test_reasoning_is_learned_from_its_opening_tag(lesson, thought):
    assert lesson({"messages": [METAL[0], thought]}, template=THINK) == [
        ASKED + taught("<think>\nIt is Sn.\n</think>\n\nTin.")
    ]


LEFT_OUT = {
    "label false": {"prompt": "Ice is", "completion": " hot.", "label": False},
    "kto_tag false": {"messages": corrected()["messages"][:2], "kto_tag": False},
    "weight 0": {"text": "Ice is hot.", "weight": 0},
    "no text or no answer": {"messages": [METAL[0], answer("Wood.", weight=0)]},
}


@pytest.mark.parametrize("reason", LEFT_OUT)
def test_a_row_that_is_marked_as_wrong_is_left_out_and_counted(lesson, caplog, reason):
    assert lesson(LEFT_OUT[reason], {"messages": METAL}) == [TIN]
    assert f"left out 1 of 2 rows, which have {reason}" in caplog.text


WARNED = {
    "`reasoning_content`": ({"messages": [METAL[0], answer("Tin.", reasoning_content="It is Sn.")]}, CHATML),
    "`<think>`": ({"messages": [METAL[0], answer("<think>Hm.</think>Wood."), user("No."), METAL[1]]}, THINK),
    "'<|stop|>'": ({"messages": METAL}, CHATML.replace("<|im_end|>", "<|stop|>")),
    "'context'": ({"prompt": "Who?", "completion": " Ann.", "context": "Ann rang."}, CHATML),
    "'reasoning'": ({"messages": METAL, "reasoning": "It is Sn."}, CHATML),
    "`weight`": ({"messages": [METAL[0] | {"train": True}, METAL[1]]}, CHATML),
    "'answer'": ({"text": "Name a metal.", "answer": "Tin."}, CHATML),
    "'label'": ({"prompt": "Ice is", "completion": " hot.", "label": "bad"}, CHATML),
    "'system'": ({"text": "Tin.", "system": "Be brief."}, CHATML),
}


@pytest.mark.parametrize("name", WARNED)
def test_what_cannot_be_learned_is_named_once(lesson, caplog, name):
    row, template = WARNED[name]
    lesson(row, row, template=template)
    assert [name in message for message in caplog.messages] == [True]


CALL_ROW = LESSONS["call"][0]
REFUSED = {
    "leaves out `tool_calls`": (CALL_ROW, NO_TOOLS),
    "`tool_calls`": (CALL_ROW, None),
    "ignores `tools`": (LESSONS["tools"][0], NO_TOOLS),
    "turn 1, of the role `system`": (
        LESSONS["system-column"][0],
        NO_TOOLS.replace("in messages", "in messages if m.role != 'system'"),
    ),
    "part of type 'video'": ({"messages": [user([{"type": "video", "video": "a.mp4"}]), METAL[1]]}, CHATML),
    "has a picture, but only text": ({"messages": METAL, "images": ["a.png"]}, CHATML),
    **{
        f"has '{column.lower()}'": ({"messages": METAL, column: value}, CHATML)
        for column, value in {
            "image_path": "red.png",
            "imageUrl": "https://example.com/7",
            "img": "iVBORw0KGgo",
            "audio_files": ["a"],
            "file_name": "shots/Red 1.JPG",
            "input_2": {"path": "a.wav", "bytes": None},
            "figure": "data:image/png;base64,iVBORw0KGgo",
        }.items()
    },
    "message has 'audio'": ({"messages": [METAL[0] | {"audio": "a.wav"}, METAL[1]]}, CHATML),
    "turn 2 is an analysis that no answer follows": (
        {"messages": [METAL[0], answer("Hm.", channel="analysis")]},
        THINK,
    ),
    "learned only with its answer": (
        {"messages": [METAL[0], answer("Hm.", channel="analysis", weight=0), METAL[1]]},
        THINK,
    ),
    "`channel` 'commentary'": ({"messages": [METAL[0], answer("One moment.", channel="commentary"), METAL[1]]}, THINK),
    "`recipient` 'functions.tide'": ({"messages": [METAL[0], answer("{}", recipient="functions.tide")]}, THINK),
    "weight is 0.5": (corrected(weight=0.5), CHATML),
    "label is 0": ({"prompt": "Ice is", "completion": " hot.", "label": 0}, CHATML),
    "different system prompts": ({"system": "Be long.", "messages": [SYSTEM, *METAL]}, CHATML),
    "preference data": ({"prompt": "Ice is", "chosen": " cold.", "rejected": " hot."}, CHATML),
    "arguments .* are not JSON": ({"messages": [user("When?"), answer(None, tool_calls=[call("{pier")])]}, CHATML),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_change_the_lesson_is_refused_by_name(lesson, message):
    row, template = REFUSED[message]
    with pytest.raises(ValueError, match=f"a.jsonl, line 1: .*{message}"):
        lesson(row, template=template)
