"""Builds the site's other pages from the README, the examples and the source that pages link to.

So each text stands once, and its links work both in a checkout and on the site.
"""

import re
from pathlib import Path

import jupytext
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

DOCS = Path(__file__).parent
ROOT = DOCS.parent
_LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = {f"examples/{path.stem}.md": _lesson(path) for path in ROOT.glob("examples/*.py")}

    def relinked(page: Path) -> str:
        def address(link: re.Match[str]) -> str:
            target = (page.parent / link[0]).resolve()
            if target.is_relative_to(DOCS):
                return target.relative_to(DOCS).as_posix()
            if target.parent == ROOT / "examples":
                return f"examples/{target.stem}.md"
            if target == ROOT / "README.md":
                return "index.md"
            if not target.is_file():
                return link[0]  # MkDocs reports it
            name = target.relative_to(ROOT).as_posix()
            listing = _code(target.read_text("utf-8"), target.suffix[1:] or "text")
            pages[f"source/{name}.md"] = f"# {name}\n\n{listing}"
            return f"source/{name}.md"

        return _LINK.sub(address, page.read_text("utf-8"))

    for file in files.documentation_pages():
        file.content_string = relinked(DOCS / file.src_uri)
    pages["index.md"] = relinked(ROOT / "README.md")
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))
    return files


def _lesson(path: Path) -> str:
    cells = jupytext.read(path).cells
    parts = [c.source if c.cell_type == "markdown" else _code(c.source, "python") for c in cells]
    figure = f"![The figure that `examples/{path.name}` saves]({path.stem}.png)"
    return "\n\n".join([parts[0], figure, *parts[1:], f"This page is `examples/{path.name}`."])


def _code(text: str, language: str) -> str:
    return f"````{language}\n{text}\n````"
