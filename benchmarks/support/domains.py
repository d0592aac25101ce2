"""Four kinds of real text, each in a training, a validation and a test part.

The folder holds WikiText-2 (Merity et al., 2016), Tiny Shakespeare (Karpathy's char-rnn) and GSM8K (Cobbe et al.,
2021). The code is that of Python's standard library.
"""

import json
import sysconfig
from pathlib import Path
from typing import NamedTuple


class Parts(NamedTuple):
    train: str
    validation: str
    test: str


def read_domains(folder: Path) -> dict[str, Parts]:
    def text(name: str) -> str:
        return (folder / name).read_text(encoding="utf-8")

    def problems(name: str) -> str:
        return "".join(f"{row['question']}\n{row['answer']}\n\n" for row in map(json.loads, text(name).splitlines()))

    library = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    code = "".join(file.read_text(encoding="utf-8")[:10_000] for file in library)  # so that no module dominates
    return {
        "wiki": _parts(text("wikitext2-valid.txt"), text("wikitext2-test.txt")),
        "plays": _parts(*_cut(text("shakespeare.txt"))),
        "maths": _parts(problems("gsm8k-train.jsonl"), problems("gsm8k-test.jsonl")),
        "code": _parts(*_cut(code)),
    }


def _parts(rest: str, test: str) -> Parts:
    return Parts(*_cut(rest), test)


def _cut(text: str) -> tuple[str, str]:
    end = len(text) * 9 // 10
    return text[:end], text[end:]
