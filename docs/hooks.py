"""Lets mkdocs build the manual from pages whose links are written for reading in the repository."""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
LINK = re.compile(r"(?<=\]\()(?!https?:|#)[^)#]+")


def place(path):
    """Where a file of the repository lies in the site."""
    return path.relative_to(DOCS if path.is_relative_to(DOCS) else ROOT)


def on_files(files, config):
    """Add the READMEs, and each file outside ``docs`` that a page links to."""
    pages = [ROOT / "README.md", *ROOT.glob("plugins/*/README.md"), *DOCS.glob("*.md")]
    linked = {(page.parent / link).resolve() for page in pages for link in LINK.findall(page.read_text("utf-8"))}
    for path in sorted({*pages, *linked}):
        if path.is_file() and not path.is_relative_to(DOCS):
            files.append(File.generated(config, place(path).as_posix(), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, page, **_):
    source = Path(page.file.abs_src_path).resolve()

    def moved(link):
        return Path(os.path.relpath(place((source.parent / link[0]).resolve()), place(source).parent)).as_posix()

    return LINK.sub(moved, markdown)
