"""How the time and the memory to prepare a data set grow with it, from a text to ten copies of that text.

python benchmarks/data_scale.py shakespeare.txt
"""

import argparse
import csv
import json
import multiprocessing
import os
import resource
import tempfile
import time
from pathlib import Path


def write(path: Path, paragraphs: list[str]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".txt":
            file.write("\n\n".join(paragraphs))
        elif path.suffix == ".csv":
            csv.writer(file).writerows([("id", "text"), *enumerate(paragraphs)])
        else:
            file.writelines(json.dumps({"text": text}) + "\n" for text in paragraphs)


def measure(path: Path, model: str) -> tuple[float, float]:
    """CPU seconds to tokenize, pack and store `path`, and the process's peak memory in MB."""
    from transformers import AutoTokenizer

    from hf_moe.data.prepare import open_sources, prepare
    from hf_moe.data.settings import DataSettings

    tokenizer, settings = AutoTokenizer.from_pretrained(model), DataSettings(str(path))
    start = time.process_time()
    prepare(*open_sources(settings), tokenizer, settings, max_length=512)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2", help="whose tokenizer to use")
    args = parser.parse_args()
    paragraphs = args.text.read_text(encoding="utf-8").split("\n\n")

    print("| Format | Seconds | At ten times the data | Peak MB | At ten times the data |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"HF_DATASETS_CACHE": folder, "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
        # A process for each measurement, since a peak never comes down.
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            for suffix in (".txt", ".jsonl", ".csv"):
                results = []
                for copies in (1, 10):
                    write(path := Path(folder, f"{copies}{suffix}"), paragraphs * copies)
                    results.append(pool.apply(measure, (path, args.model)))
                cells = (f"{one:.1f} | × {ten / one:.2f}" for one, ten in zip(*results, strict=True))
                print(f"| `{suffix}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
