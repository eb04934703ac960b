"""MkDocs hooks that add the generated pages to the site. mkdocs.yml loads this file.

The pages link to files of the repository, so that they can be read there too. The site gets a copy of each
such file as a page, and the links are pointed at the copies.
"""

import ast
import posixpath
import re
from pathlib import Path
from typing import Any

import c_reference

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "python" / "rlshm"
HEADER = ROOT / "include" / "rlshm.h"
# For each page that the site takes from outside docs/, its file in the repository.
OUTSIDE_PAGES = {
    "index.md": "README.md",
    "changelog.md": "CHANGELOG.md",
    "contributing.md": "CONTRIBUTING.md",
}
# In a reference page, the generated text replaces this line and all that follows it.
MARKER = "<!-- generated -->"


def public_modules() -> dict[str, Path]:
    found = {"rlshm": PACKAGE / "__init__.py"}
    for path in sorted(PACKAGE.iterdir()):
        source = path / "__init__.py" if path.is_dir() else path
        if not path.name.startswith("_") and source.suffix == ".py" and source.exists():
            found[f"rlshm.{path.stem}"] = source
    return found


def exported_names(source: Path) -> list[str]:
    """Reads a module's `__all__` without importing the module, which would need the build and PyTorch."""
    for statement in ast.parse(source.read_text()).body:
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "__all__":
            return list(ast.literal_eval(statement.value))
    raise ValueError(f"{source} is public, so it needs an __all__")


def python_reference() -> str:
    """Directives for mkdocstrings: each module's docstring, then its functions, then its classes."""
    parts = []
    for module, source in public_modules().items():
        parts.append(f"::: {module}\n    options: {{heading_level: 2, members: false}}")
        names = sorted(exported_names(source), key=lambda name: (name[0].isupper(), name))
        # Users construct an adapter's classes themselves, but get most of the others from a job.
        options = "" if module == "rlshm" else "\n    options: {merge_init_into_class: true}"
        parts += [f"::: {module}.{name}{options}" for name in names]
    return "\n\n".join(parts) + "\n"


def source_pages() -> dict[str, str]:
    """For the header and each example, the name of the page that shows it, and its file."""
    sources = [HEADER, *sorted((ROOT / "examples").glob("*.*"))]
    return {f"source/{path.name}.md": str(path.relative_to(ROOT)) for path in sources}


def point_links_at_site(markdown: str, page: str) -> str:
    copies = {file: name for name, file in (OUTSIDE_PAGES | source_pages()).items()}
    folder = "" if page in OUTSIDE_PAGES else "docs"

    def on_site(link: re.Match[str]) -> str:
        file = posixpath.normpath(posixpath.join(folder, link[0]))
        return copies.get(file, file.removeprefix("docs/"))

    return re.sub(r"(?<=\]\()[\w./-]+(?=[#)])", on_site, markdown)


def on_files(files: Any, config: Any) -> Any:
    # This is a class method. Reaching it through a file lets the tests load this module without MkDocs.
    generated = files.get_file_from_path("guide.md").generated
    for name, file in OUTSIDE_PAGES.items():
        files.append(generated(config, name, content=(ROOT / file).read_text()))
    for name, file in source_pages().items():
        language = "python" if file.endswith(".py") else "c"
        content = f"# {file}\n\n````{language}\n{(ROOT / file).read_text()}````\n"
        files.append(generated(config, name, content=content))
    return files


def complete_page(markdown: str, page: str) -> str:
    if page in source_pages():
        return markdown
    markdown = point_links_at_site(markdown, page)
    if page == "python-reference.md":
        return markdown[: markdown.index(MARKER)] + python_reference()
    if page == "c-reference.md":
        return markdown[: markdown.index(MARKER)] + c_reference.render(HEADER.read_text())
    return markdown


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    return complete_page(markdown, page.file.src_uri)
