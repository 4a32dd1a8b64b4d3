"""Makes the site mirror the repository, so that the pages' relative links work on it as they do in plain Markdown.

The README is the home page. A source file or a folder that a page links to gets a page that shows it.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, Files
from pygments.formatters import HtmlFormatter

ROOT = Path(__file__).parents[1]
# The navigation, in order. A page stands in the first section that has a pattern for it.
SECTIONS = [
    (None, ["README.md", "docs/tutorial.md"]),
    ("How to", ["docs/how-to/**/*.md"]),
    ("Topics", ["docs/*.md"]),
    ("Examples", ["examples/*.md", "examples/*/*.md"]),
    ("Reference", [f"docs/reference/{name}.md" for name in ("index", "config", "commands", "expt", "*")]),
    ("Project", ["*.md", "docs/**/*.md"]),
]
_PICTURES = (".gif", ".jpeg", ".jpg", ".png", ".svg", ".webp")
_CODE_OR_LINK = re.compile(r"^```.*?^```|`[^`\n]*`|\]\((?P<target>[^)\s:#]+)(?:#[^)\s]*)?\)", re.MULTILINE | re.DOTALL)
_STYLE = """
.rst-content table.docutils td, .rst-content table.docutils th { white-space: normal; }
.wy-nav-content { max-width: 64em; }
"""


def _sections():
    seen = set()
    for title, patterns in SECTIONS:
        found = [path.relative_to(ROOT).as_posix() for pattern in patterns for path in sorted(ROOT.glob(pattern))]
        if pages := [page for page in dict.fromkeys(found) if page not in seen]:
            seen.update(pages)
            yield title, pages


def _anchor(heading, separator):
    """The anchor of a heading, as GitHub makes it."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", separator)


def _target(page, link):
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), link))


def _shown_as(name):
    """The file of the site that stands for one of the repository. A missing one stays, for MkDocs to report."""
    path = ROOT / name
    if path.is_dir():
        return posixpath.normpath(f"{name}/README.md")
    return f"{name}.md" if path.is_file() and path.suffix not in (".md", *_PICTURES) else name


def _page_for(name):
    if (path := ROOT / name).is_file():
        return f"# {name}\n\n````{path.suffix[1:] or 'text'}\n{path.read_text(encoding='utf-8').rstrip()}\n````\n"
    inside = [each.name for each in sorted(path.iterdir()) if each.name[0] not in "._" and each.name != "outputs"]
    return f"# {name}\n\n" + "".join(f"- [`{each}`]({each})\n" for each in inside)


def on_config(config):
    config.nav = [item for title, pages in _sections() for item in ([{title: pages}] if title else pages)]
    config.mdx_configs.setdefault("toc", {})["slugify"] = _anchor
    config.extra_css = ["site.css"]


def on_files(files, config):
    site = Files([file for file in files if file.src_dir != config.docs_dir])  # the theme's and the search's
    site.append(File.generated(config, "site.css", content=HtmlFormatter().get_style_defs(".codehilite") + _STYLE))
    waiting = [page for _, pages in _sections() for page in pages]
    while waiting:
        shown = _shown_as(name := waiting.pop())
        if shown in site.src_uris or name.startswith("..") or not (ROOT / name).exists():
            continue
        if (ROOT / shown).is_file():
            file = File(shown, str(ROOT), config.site_dir, config.use_directory_urls)
        else:
            file = File.generated(config, shown, content=_page_for(name))
        site.append(file)
        if file.is_documentation_page() and not ((ROOT / name).is_file() and shown != name):
            links = (found["target"] for found in _CODE_OR_LINK.finditer(file.content_string))
            waiting += [_target(shown, link) for link in links if link]
    return site


def on_page_markdown(markdown, page, config, files):
    def relinked(found):
        here = page.file.src_uri
        if not found["target"] or (shown := _shown_as(name := _target(here, found["target"]))) == name:
            return found[0]
        return f"]({posixpath.relpath(shown, posixpath.dirname(here) or '.')})"

    return _CODE_OR_LINK.sub(relinked, markdown)
