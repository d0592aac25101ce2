"""The `hf-moe` command.

Each command is a module of this package with a docstring (its help), `add_arguments(parser)` and `run(args)`. Only the
one that was asked for is imported.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence

COMMANDS = {
    "train": "convert a model and fine-tune it, from a recipe or flags",
    "demo": "watch distilgpt2 become a mixture of experts and learn",
    "convert": "write a dense model's checkpoint as a mixture of experts",
    "merge": "make several fine-tunes of one base the experts of one model",
    "report": "write an HTML page that shows which text goes to which expert",
    "export": "write a stock Transformers checkpoint that needs no hf_moe",
    "push": "upload a model, its tokenizer and its card to the Hub",
    "doctor": "say which kernels run on this machine, and why",
}

# What bad input raises. Anything else is a bug, and keeps its traceback.
USER_ERRORS = (ValueError, OSError, ImportError, NotImplementedError)


def build_parser(command: str | None = None) -> argparse.ArgumentParser:
    """The parser of `hf-moe`, which lists every command but knows the arguments of `command` alone."""
    parser = argparse.ArgumentParser(prog="hf-moe", description="Mixtures of experts from pretrained models.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(
            name, help=summary, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        if name == command:
            module = importlib.import_module(f"{__name__}.{name}")
            subparser.description = module.__doc__
            module.add_arguments(subparser)
            subparser.add_argument("--traceback", action="store_true", help="show where an error came from")
            subparser.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run one command. A failure exits with status 1 and a message."""
    argv = sys.argv[1:] if argv is None else argv
    command = argv[0] if argv else None
    args = build_parser(command).parse_args(argv)
    try:
        args.run(args)
    except USER_ERRORS as error:
        if args.traceback:
            raise
        sys.exit(f"hf-moe {command}: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
