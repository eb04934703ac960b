"""The documentation's samples run, and its links lead somewhere."""

import os
import re
import sys

import pytest
from processes import COMMAND, ROOT, output

pytestmark = pytest.mark.unsanitized

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
# tests/hardware/ has the samples that need a GPU, and tests/vm/ and tests/packages/ have
# those that change the machine.
CHANGES_THE_MACHINE = re.compile(r"\b(sudo|make|cc) ")


def named_file(sample):
    """A Python sample whose first line is such as `# trainer.py` is a file, which shell samples run."""
    found = re.match(r"# (\w+\.py)\n", sample)
    return found and found[1]


def samples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def shell_samples(page):
    return [each for each in samples(page, "sh") if not CHANGES_THE_MACHINE.search(each)]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.name != "gpu.md" and samples(page, "python") + shell_samples(page)],
    ids=lambda page: page.name,
)
def test_the_samples_of_a_page_run_in_order(start_service, directory, page):
    if page.name != "guide.md":
        start_service("--state-dir", directory / "state")
    python = samples(page, "python")
    for sample in filter(named_file, python):
        (directory / named_file(sample)).write_text(sample)
    (directory / "samples.py").write_text("\n".join(each for each in python if not named_file(each)))
    output(sys.executable, directory / "samples.py")
    path = f"{COMMAND.parent}:{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    script = "\n".join(["trap 'kill $(jobs -p) 2>/dev/null || true' EXIT", *shell_samples(page)])
    printed = output("bash", "-exc", script, cwd=directory, env=os.environ | {"PATH": path})
    # The tutorial's comments say what its trainer prints after each kill.
    resumed = re.compile(r"starting from version (\d+)")
    assert resumed.findall(printed) == resumed.findall(script)


def test_each_source_path_that_a_page_names_exists():
    folders = "|".join(path.name for path in ROOT.iterdir() if path.is_dir() and path.name.isalpha())
    for page in PAGES:
        for path in re.findall(rf"`(?!build/|dist/)((?:{folders})/[\w./-]*)`", page.read_text()):
            assert (ROOT / path).exists(), (page, path)


def test_each_link_and_each_make_target_exists():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
            ], (page, anchor)
        for name in re.findall(r"(?:`|^)make ([a-z-]+)", page.read_text(), re.MULTILINE):
            assert re.search(rf"^{name}:", (ROOT / "Makefile").read_text(), re.MULTILINE), name
