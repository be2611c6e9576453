"""MkDocs hooks. The pages link to files outside docs/, as plain Markdown does, so the site gets a copy of each."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    text = "".join(page.content_string for page in files.documentation_pages())
    linked = {ROOT / name for name in re.findall(r"\]\(\.\./([^)#]+)", text)}
    for path in sorted(linked | set(ROOT.glob("model_cards/*/*.svg"))):
        if path.is_file():  # MkDocs reports any other as a broken link
            files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """On the site, docs/ and the repository's root are one folder."""
    return markdown.replace("](docs/" if page.file.generated_by else "](../", "](")
