"""Generates docs/reference from the docstrings, conf/ and the commands' parsers: `python -m tools.reference`."""

from pathlib import Path

from tools.reference import api, commands, config
from tools.reference.text import bullet, page, paragraph

FOLDER = Path(__file__).parents[2] / "docs" / "reference"


def _index() -> list[str]:
    return [
        "# Reference",
        paragraph(
            "Look up a config key, a command or a Python name here. To learn expt, start at the "
            "[README](../../README.md)."
        ),
        "\n".join(
            [
                bullet("[Config keys](config.md): every group, option and key, with its default and its meaning."),
                bullet("[Commands](commands.md): every command, with its arguments."),
            ]
        ),
        "## Python",
        "\n".join(
            bullet(f"[`expt{'' if name == 'expt' else '.' + name}`]({name}.md): {api.module_summary(name)}")
            for name in api.by_page()
        ),
        paragraph("These names are public, and later releases keep them working. Every other module is private."),
    ]


def pages() -> dict[str, str]:
    """The text of each file, by its name."""
    blocks = {"index": _index(), "config": config.blocks(), "commands": commands.blocks()}
    blocks |= {name: api.blocks(name) for name in api.by_page()}
    return {f"{name}.md": page(each) for name, each in blocks.items()}
