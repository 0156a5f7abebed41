"""For mkdocs: the manual links to `../examples`, which a site does not have, so each example gets a page."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
_LANGUAGES = {".py": "python", ".toml": "toml", ".xml": "xml"}
_LINK = re.compile(r"\]\(\.\./examples/?([^)]*?)/?\)")


def on_files(files: Any, config: Any) -> Any:
    linked = {name for file in files.documentation_pages() for name in _LINK.findall(file.content_string)}
    for name in sorted(linked):
        if (path := EXAMPLES / name).exists():
            sources = (
                [path] if path.is_file() else sorted(p for p in path.rglob("*") if p.suffix in _LANGUAGES)
            )
            blocks = [
                f"## {source.relative_to(EXAMPLES)}\n\n````{_LANGUAGES[source.suffix]}\n{source.read_text()}````\n"
                for source in sources
            ]
            files.append(
                File.generated(config, _page(name), content="\n".join([f"# examples/{name}\n", *blocks]))
            )
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    return _LINK.sub(lambda link: f"]({_page(link[1])})", markdown)


def _page(name: str) -> str:
    return f"examples/{name.replace('/', '-') or 'all'}.md"
