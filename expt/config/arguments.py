"""The command line as users type it: what Hydra's grammar lacks is mended, or the right quoting is shown."""

import re
import shlex
import unicodedata
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from expt._base.limits import MOST_DEPTH
from expt.errors import ConfigError

_KEY = r"[+~]{0,2}[A-Za-z_][\w./@$-]*"
_FUNCTIONS = "choice|range|interval|glob|sort|shuffle|tag|int|float|str|bool|json_str|extend_list"
_SWEEP_FLAGS = ("-m", "--multirun")
_FLAGS_WITH_VALUES = re.compile(r"-(c|p|cp|cn|cd|i)|--(cfg|package|config-\w+|info|experimental-rerun)")
_FLAGS = re.compile(r"--(cfg|package|config-\w+|info|experimental-rerun)=.*|--(help|hydra-help|version|resolve|run)")


def in_quotes(value: str) -> str:
    return QuotedString(value, Quote.single).with_quotes()


def for_shell(override: str) -> str:
    return shlex.quote(override) if "'" not in override or re.search(r'["$`!]|\\\\|\\$', override) else f'"{override}"'


def as_text(override: str) -> str:
    """What to type so that all after the first = is one text."""
    key, _, value = override.partition("=")
    quote = Quote.double if re.search(r"[$`!]", value) else Quote.single  # the shell's own must then be single
    return for_shell(f"{key}={QuotedString(value, quote).with_quotes()}")


def _parses(override: str) -> bool:
    try:
        OverridesParser.create().parse_override(override)
    except (HydraException, ValueError):
        return False
    return True


def _is_plain(word: str) -> bool:
    """Whether the word has nothing to which the grammar gives a meaning, and nothing that only looks like that."""
    return all(letter in " _/.+-~%@*?|" or unicodedata.category(letter)[0] in "LMN" for letter in word)


def _with_words_quoted(argument: str) -> str:
    """Quote the words that have a ~ or letters beyond ASCII, which can only be text."""
    found = re.fullmatch(rf"({_KEY}=\[?)([^\[\]]*)(\]?)", argument, re.ASCII)
    if found is None or not all(map(_is_plain, words := [word.strip() for word in found[2].split(",")])):
        return argument
    if "~" in words or (found[2].isascii() and "~" not in found[2]):  # a lone ~ may be meant as YAML's null
        return argument
    quoted = (word if word.isascii() and "~" not in word else in_quotes(word) for word in words)
    return f"{found[1]}{','.join(quoted)}{found[3]}"


def _check_size(argument: str) -> None:
    key, _, value = argument.partition("=")
    depth = deepest = key.count(".") + 1
    for bracket in re.findall(r"[][{}()]", value):
        depth += 1 if bracket in "[{(" else -1
        deepest = max(deepest, depth)
    if deepest > MOST_DEPTH:
        raise ConfigError(f"{argument[:40]}... is nested beyond the limit of {MOST_DEPTH} levels. Flatten it.")
    if re.fullmatch(r".*(?<![\w'\"])\d{4000,}.*", value):  # Python reads no more digits than about these
        raise ConfigError(f"{key} has a number of thousands of digits. Give a smaller value.")


def mend_overrides(overrides: Sequence[str]) -> list[str]:
    for override in overrides:
        _check_size(override)
    return [_with_words_quoted(each) for each in overrides]


def mend_arguments(arguments: Sequence[str]) -> list[str]:
    """Mend the arguments of `expt run`, and put -m first, since Hydra does not take it between overrides."""
    for before, argument, after in zip(["", *arguments], arguments, [*arguments[1:], ""], strict=False):
        named = re.fullmatch(r"--(\w[\w/-]*\.[\w.]+|\w[\w./-]*(?==))(?:=(.*))?", argument)
        if named and not (_FLAGS.fullmatch(argument) or _FLAGS_WITH_VALUES.fullmatch(before)):
            override = f"{named[1]}={after or 'VALUE' if named[2] is None else named[2]}"
            raise ConfigError(f"{argument} is no option. Set a key without the dashes: {for_shell(override)}")
    return sorted(mend_overrides(arguments), key=lambda argument: argument not in _SWEEP_FLAGS)


def overrides_among(arguments: Sequence[str]) -> list[str]:
    pairs = zip(["", *arguments], arguments, strict=False)
    return [each for before, each in pairs if each[:1] != "-" and not _FLAGS_WITH_VALUES.fullmatch(before)]


def _starts_override(argument: str) -> bool:
    return bool(re.match(rf"{_KEY}=|~[A-Za-z_][\w./@]*$", argument, re.ASCII))


def _split_by_shell(override: str, overrides: Sequence[str]) -> str | None:
    """Join the override that this one is a piece of, if the shell has cut it at its spaces."""
    if override not in overrides:
        return None
    start = end = overrides.index(override)
    while start and not _starts_override(overrides[start]) and overrides[start + 1 : start + 2] != ["="]:
        start -= 1
    while end + 1 < len(overrides) and not _starts_override(overrides[end + 1]):
        end += 1
    whole = re.sub(r" ?= ?", "=", " ".join(overrides[start : end + 1]), count=1)
    return whole if start < end and _starts_override(whole) else None


def unreadable(override: str, cause: str, overrides: Sequence[str]) -> ConfigError:
    """Explain why Hydra's parser has refused one of `overrides`. `cause` is its own message."""
    return ConfigError(f"Cannot read the override {override!r}: {_diagnosis(override, cause, overrides)}")


def _diagnosis(override: str, cause: str, overrides: Sequence[str]) -> str:
    if odd := re.search(r"[\u2010-\u2015\u2212\u2018\u2019\u201c\u201d\u00a0\u200b\u202f\ufeff\r]", override):
        name = unicodedata.name(odd[0], "").lower() or "carriage return, as in a script with Windows' line ends"
        kept = f", or to keep it write {as_text(override)}" if _starts_override(override) and odd[0] != "\r" else "."
        return f"it holds {odd[0]!a}, a {name}. Type the plain character instead, or none{kept}"
    if whole := _split_by_shell(override, overrides):
        right = for_shell(whole) if _parses(_with_words_quoted(whole)) else as_text(whole)
        return f"the shell splits a command at its spaces. If these words are one override, write {right}"
    key, equals, value = override.partition("=")
    if not equals:
        return "it has no =. Write KEY=VALUE, or GROUP=OPTION for the file conf/GROUP/OPTION.yaml."
    if not _parses(f"{key}=1"):
        if _parses(tight := f"{key.strip()}={value.strip()}"):
            return f"it has a space beside its key. Write {for_shell(tight)}"
        return "a key has only ASCII letters, digits, _ and -, with dots between its parts. Set any other in a file."
    if re.match(rf"({_FUNCTIONS})\(", value):
        reason = cause.partition("\nSee ")[0].splitlines()[-1]
        return f"{reason}. Correct the call or, if it is text, write {as_text(override)}"
    if re.search(r"\$\{[^}]*\$\{", value) and value.count("{") == value.count("}") and value[0] not in "[{":
        return f"one interpolation within another needs quotes. Write {as_text(override)}"
    if value[:1] in ("[", "{") or "${" in value:
        return (
            "its brackets do not pair up, or a member needs quotes, as in "
            f"\"{key}=['a=b',c]\". If it is all one text, write {as_text(override)}"
        )
    if re.fullmatch(r"\(.*,.*\)", value) and _parses(listed := f"{key}=[{value[1:-1]}]"):
        return f"a list takes square brackets. Write {for_shell(listed)}"
    special = " ".join(dict.fromkeys(re.findall(r"[^A-Za-z0-9 _/.+$%*@?|:\\-]", value))) or "these characters"
    return (
        f"you must quote a value that holds {special} for Hydra, within the shell's quotes. Write {as_text(override)}"
    )
