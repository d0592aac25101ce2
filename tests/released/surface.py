"""The public surface of the hf_moe that is imported, as plain values."""

import inspect
from unittest import mock

import hf_moe
from hf_moe.cli import parse

COMMANDS = ["train", "demo", "convert", "merge", "report", "export", "push", "doctor"]


def signatures():
    """For each public callable its parameters, as [name, kind, default]. Other public members have none."""
    public = {name: getattr(hf_moe, name) for name in hf_moe.__all__ if name != "functional"}
    public |= {f"functional.{name}": getattr(hf_moe.functional, name) for name in hf_moe.functional.__all__}
    for name, cls in list(public.items()):
        ours = [base for base in getattr(cls, "__mro__", ()) if base.__module__.startswith("hf_moe")]
        members = {member for base in ours for member in vars(base) if not member.startswith("_")}
        public |= {f"{name}.{member}": getattr(cls, member) for member in members}
    return {name: _parameters(value) for name, value in sorted(public.items())}


def flags(command):
    """The flags of a command. Those of `train` are the recipe keys too."""
    with mock.patch("argparse.ArgumentParser.parse_known_args", autospec=True, side_effect=SystemExit) as parse_args:
        try:
            parse([command])
        except SystemExit:
            parser = parse_args.call_args.args[0]
    return sorted(flag for action in parser._actions for flag in action.option_strings)


def _parameters(value):
    if not (inspect.isclass(value) or inspect.isroutine(value)):
        return []
    parameters = inspect.signature(value).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]
