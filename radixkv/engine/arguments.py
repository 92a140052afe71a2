"""The engine's first step: spell the launcher's flags for SGLang's own parser, then serve.

The flags arrive in the private runtime folder, so that no key shows in the process list.
"""

import argparse
import gc
import json
import sys
from collections.abc import Mapping

from radixkv.config import ConfigError, runtime
from radixkv.config.errors import did_you_mean, quoted
from radixkv.config.flags import as_switch, may_be_secret
from radixkv.engine import cpu

# Defaults of ours for flags that only some releases have. At its own level 2, SGLang 1.0.1 keeps no state
# at a prompt's end, so a hybrid model misses whenever a client rewrites the last answer.
_PROD_DEFAULTS = {"hybrid-cache-checkpoints-level": 3}


def prod_defaults(parser: argparse.ArgumentParser) -> dict[str, int]:
    """The defaults that prod changes, among the flags that this release has."""
    return {
        name: value for name, value in _PROD_DEFAULTS.items() if f"--{name}" in parser._option_string_actions
    }


def command_line(parser: argparse.ArgumentParser, flags: Mapping[str, object]) -> list[str]:
    """Raises ConfigError for a flag or value that `parser` would not take.

    Abbreviations are not taken, since they would slip past the list of conflicts.
    """
    actions = {option[2:]: action for action in parser._actions for option in action.option_strings}
    words = []
    for name, value in flags.items():
        if name not in actions:
            raise ConfigError(f"SGLang has no such flag{did_you_mean(name, actions)}", f"sglang.{name}")
        try:
            words += _spell(name, value, actions[name])
        except ValueError as error:
            raise ConfigError(str(error), f"sglang.{name}") from None
    return words


def _spell(name: str, value: object, action: argparse.Action) -> list[str]:
    if action.nargs == 0:
        on = as_switch(value)
        if on is None:
            raise ValueError("it is a switch: write true or false")
        opposites = [option for option in action.option_strings if option != f"--{name}"]
        if on:
            return [f"--{name}"]
        return opposites[:1] if isinstance(action, argparse.BooleanOptionalAction) else []
    if action.nargs == "?" and isinstance(value, bool):
        return [f"--{name}"] if value else []
    if action.nargs in ("+", "*"):
        items = value if isinstance(value, list) else [value]
        if not items and action.nargs == "+":
            raise ValueError("it needs at least one value")
        return [f"--{name}", *(_word(name, item, action) for item in items)]
    return [f"--{name}={_word(name, value, action)}"]


def _word(name: str, value: object, action: argparse.Action) -> str:
    word = value if isinstance(value, str) else json.dumps(value)
    choices = [str(choice) for choice in action.choices or ()]
    for choice in choices:
        # YAML reads a bare `off` as false.
        if choice.lower() == word.lower() or (isinstance(value, bool) and as_switch(choice) is value):
            return choice
    shown = "the value" if may_be_secret(name) else quoted(word)
    try:
        parsed = action.type(word) if callable(action.type) else word
    except (ValueError, TypeError, argparse.ArgumentTypeError):
        kind = getattr(action.type, "__name__", "value").replace("loads", "JSON").replace("_", " ")
        raise ValueError(f"SGLang cannot read {shown} as {kind}") from None
    if action.choices and parsed not in action.choices:
        raise ValueError(f"{shown} is not one of {', '.join(choices)}{did_you_mean(word, choices)}")
    return word


def sglang_parser() -> argparse.ArgumentParser:
    """Imports SGLang, which takes many seconds, and returns its parser. Leaves garbage collection off."""
    # These imports make many objects, and nearly all stay; collecting among them costs seconds.
    gc.disable()
    cpu.import_sglang()
    from sglang.srt.plugins import load_plugins

    # Plugins add choices to SGLang's flags, so they load first.
    load_plugins()
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return parser


def main() -> None:
    parser = sglang_parser()
    from radixkv.engine import serve

    handed = json.loads((runtime.folder() / "flags.json").read_bytes())
    defaults = prod_defaults(parser) if runtime.settings().kv_cache.mode == "prod" else {}
    try:
        words = command_line(parser, defaults | handed["flags"])
    except ConfigError as error:
        error.place = handed["places"].get(error.key, "")
        runtime.refusal(str(error))
        sys.exit(2)
    gc.freeze()
    gc.enable()
    serve.main(words)


if __name__ == "__main__":
    main()
