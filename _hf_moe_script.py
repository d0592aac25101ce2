"""The `hf-moe` executable. It stands outside the package so that it can print help without importing the package."""

import importlib.util
import sys


def main() -> None:
    if len(sys.argv) == 1 or {"-h", "--help"} & set(sys.argv):
        # hf_moe/__init__.py registers our models with Transformers, which takes seconds. Leave it unexecuted.
        sys.modules["hf_moe"] = importlib.util.module_from_spec(importlib.util.find_spec("hf_moe"))
    importlib.import_module("hf_moe.cli").main()
