"""Config files as editors save them, and what is wrong with one that Hydra cannot read or find."""

import copy
import functools
import io
import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from expt._base.compat import config_header, wrap_method
from expt._base.files import short_path
from expt._base.limits import check_yaml
from expt._base.text import SAVE_AS_UTF8, decode, is_garbled
from expt.errors import ConfigError

_PASTED_SPACE = re.compile(r"^[^#\n\"']*?(?:^ *|[:,-] *)[\u00a0\u2000-\u200b\u202f\u3000]", re.MULTILINE)


def _remedy(line: str, problem: str) -> str:
    """Say how to mend the line in which the parser stopped."""
    key, _, value = line.strip().removeprefix("- ").partition(": ")
    if "\t" in line and "'\\t'" in problem:
        return "YAML takes no tabs there. Replace them with spaces."
    if "escape" in problem and value:
        return (
            f"Within double quotes a backslash is an escape. Use single quotes: {key}: {_quoted(value.strip(chr(34)))}"
        )
    if "duplicate key" in problem:
        return "Keep one of the two."
    if "another document" in problem:
        return "A config is one document. Remove the ---."
    if "constructor for the tag" in problem:
        return "A config holds plain values. Remove the tag, and name a class with _target_."
    if re.search(r"[\[{].*\$\{", line):
        return "Within [ ] or { }, put an interpolation in quotes: ['${a}']"
    if value[:1] in tuple("*&%@`!") or (": " in value and value[0] not in "[{'\""):
        return f"If the value is text, quote it: {key}: {_quoted(value)}"
    return "Check its indentation, brackets and quotes, and that a space follows each key's colon."


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _syntax_error(error: yaml.YAMLError, text: str, name: Path) -> ConfigError:
    if not (isinstance(error, yaml.MarkedYAMLError) and error.problem_mark):
        return ConfigError(f"{name} is not YAML: {str(error).splitlines()[0]}. Save it as plain text, in UTF-8.")
    number, problem = error.problem_mark.line, str(error.problem)
    begun = error.context_mark.line if error.context_mark else number
    context = f" ({error.context} from line {begun + 1})" if begun != number else ""
    lines = text.split("\n")
    if any(is_garbled(lines[each].partition("#")[0]) for each in (begun, number) if each < len(lines)):
        return ConfigError(f"{name}, line {begun + 1}: {problem}, near bytes that do not decode: {SAVE_AS_UTF8}.")
    line = "".join(lines[number : number + 1])
    return ConfigError(f"{name}, line {number + 1}: {problem}{context}. {_remedy(line, problem)}")


def _refuse_garbled_values(text: str, name: Path) -> None:
    """Refuse a key or a value with bytes that did not decode. In a comment they do no harm."""
    for token in yaml.scan(text):
        if isinstance(token, yaml.ScalarToken) and is_garbled(token.value):
            line = token.start_mark.line + 1
            raise ConfigError(
                f"{name}, line {line}: {token.value[:40]!r} has bytes that do not decode: {SAVE_AS_UTF8}."
            )


@functools.lru_cache(256)  # a command composes several times
def _text_of(content: bytes, name: Path) -> str:
    text = io.StringIO(decode(content), newline=None).read()
    if pasted := _PASTED_SPACE.search(text):  # YAML would take it for a letter of the key or of the value
        raise ConfigError(
            f"{name}, line {pasted.string.count(chr(10), 0, pasted.end()) + 1}: {pasted[0][-1]!a} only looks like a "
            "space, as happens to text from a web page. Replace it with a space."
        )
    try:
        check_yaml(text, name, yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise _syntax_error(error, text, name) from error
    if is_garbled(text):
        _refuse_garbled_values(text, name)
    return text


def _load_config(stock: Callable[..., ConfigResult], source: ConfigSource, config_path: str) -> ConfigResult:
    """Read a user's file. Hydra takes only UTF-8, and overlooks `# @package` after a byte-order mark or a `---`."""
    path = Path(source.path, config_path.removesuffix(".yaml") + ".yaml")
    if source.provider == "main" or not path.is_file():  # the built-in files need no care
        return stock(source, config_path)
    name = short_path(path)
    try:
        text = _text_of(path.read_bytes(), name)
    except OSError as error:
        raise ConfigError(f"Cannot read {name}: {error.strerror}. Check its permissions.") from error
    try:
        if (header := config_header(source, text.lstrip().removeprefix("---"))) is None:
            return stock(source, config_path)
    except ValueError as error:
        raise ConfigError(f"{name}: {error}. Write it alone on its line, as in: # @package _global_") from error
    try:
        config: Any = OmegaConf.load(io.StringIO(text))
    except yaml.YAMLError as error:
        raise _syntax_error(error, text, name) from error
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        raise ConfigError(
            f"{name}: cannot read {error.full_key or 'a key'}: {cause}. Correct it, or write \\${{ for a literal ${{."
        ) from error
    except (OSError, ValueError) as error:  # a lone number, or one of thousands of digits
        raise ConfigError(f"{name} is no config: {str(error).partition(';')[0]}. Write lines of KEY: VALUE.") from error
    if OmegaConf.is_dict(config) and len(config) == 1 and isinstance(yaml.compose(text), yaml.ScalarNode):
        raise ConfigError(f"{name} has no keys. Write each as KEY: VALUE, with a space after the colon.")
    return ConfigResult(source.provider, source.full_path(), config, header)


def _read_files_with(load: Callable[..., ConfigResult]) -> None:
    for source in Plugins.instance().discover(ConfigSource):
        if issubclass(source, ConfigSource) and source.scheme() == "file":
            wrap_method(source, "load_config", load)


def read_configs_with_care() -> None:
    _read_files_with(_load_config)


def read_configs_once() -> None:
    """Keep each file as it was first read, so that an edit does not reach the later trials of a search."""
    known: dict[tuple[str, str], ConfigResult] = {}

    def load(stock: Callable[..., ConfigResult], source: ConfigSource, config_path: str) -> ConfigResult:
        if (key := (source.path, config_path)) not in known:
            known[key] = _load_config(stock, source, config_path)
        return copy.deepcopy(known[key])

    _read_files_with(load)


def misplaced(config_path: str) -> str | None:
    """Give the remedy if the file of `group/option` is there under another ending or in another folder."""
    group, _, option = config_path.rpartition("/")
    stem, folder = re.sub(r"\.(ya?ml)$", "", option, flags=re.IGNORECASE), Path("conf", group)
    right = folder / f"{stem}.yaml"
    if right.is_file():
        return f"Name it without its ending: {group}={stem}"
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        if re.fullmatch(rf"{re.escape(stem)}(\.(?i:ya?ml|txt))*", path.name) and path.is_file():
            return f"Hydra reads only files that end in .yaml. Rename it: {shlex.join(['mv', str(path), str(right)])}"
    for other in sorted(Path().glob("*/")):
        if other.name != "conf" and os.access(other / group / right.name, os.F_OK):
            return f"It is in ./{other}. Rename that folder to conf, or add --config-dir {shlex.quote(str(other))}"
    return None
