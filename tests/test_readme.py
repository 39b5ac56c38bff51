"""The README's commands do what it shows, and the manual's links lead somewhere."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from jobs import badbatch, run_pytest
from service.harness import TOKEN, Server, environment, need

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
MARKDOWN = MarkdownIt().enable("table")
BLOCKS = re.findall(r"```\w+\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


@pytest.fixture
def example(tmp_path):
    shutil.copy(ROOT / "examples/tagger.py", tmp_path)
    subprocess.run(
        [sys.executable, "-B", ROOT / "examples/save_bundle.py", tmp_path / "bundle.pt"], check=True
    )
    return tmp_path


def test_the_bundle_gives_the_lines_and_the_test_shown(example):
    command, *shown = next(x for x in BLOCKS if x.startswith("$ badbatch shrink")).splitlines()
    words = shlex.split(command, comments=True)[2:]
    done = badbatch(*words, cwd=example, env=environment(COLUMNS="100"))
    assert shown
    assert [line for line in shown if line not in done.stdout.splitlines()] == []
    written = (example / "badbatch-out/test_reproducer.py").read_text()
    assert re.sub(r"torch \d\S+", "", written) in [re.sub(r"torch \d\S+", "", x) for x in BLOCKS]


def test_the_tutorial_prints_the_lines_shown(tmp_path):
    shutil.copytree(ROOT / "examples/tutorial", tmp_path, dirs_exist_ok=True)
    text = "".join(
        re.findall(r"```console\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = environment(PATH=path, COLUMNS="100", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    for step in text.split("$ ")[1:]:
        command, *shown = step.splitlines()
        shown += [y for x in BLOCKS if x.startswith(f"$ {command}\n") for y in x.splitlines()[1:]]
        done = subprocess.run(command, shell=True, cwd=tmp_path, env=env, capture_output=True)
        printed = (done.stdout + done.stderr).decode()
        assert [line for line in shown if line not in printed] == [], printed


def test_the_curl_calls_fetch_a_pytest_file_that_passes(example):
    need("curl"), need("jq")
    (calls,) = (block for block in BLOCKS if "curl" in block)
    with Server(example) as server:
        script = calls.replace("http://127.0.0.1:8000", server.url)
        env = environment(BADBATCH_TOKEN=TOKEN, no_proxy="127.0.0.1")
        subprocess.run(["bash", "-ec", script], cwd=example, env=env, check=True)
    assert "2 passed" in run_pytest(example, "test_reproducer.py").stdout


def links(page):
    """Yields the file and the anchor of each relative link and image."""
    for block in MARKDOWN.parse(page.read_text()):
        for token in block.children or ():
            target = token.attrs.get("href") or token.attrs.get("src")
            if target and "://" not in target:
                file, _, anchor = target.partition("#")
                yield (page.parent / file).resolve() if file else page, anchor


def anchors(page):
    """Returns the anchors that GitHub gives to the headings, where a repeated one gets a number."""
    seen = Counter()
    for opening, heading in pairwise(MARKDOWN.parse(page.read_text())):
        if opening.type == "heading_open":
            text = "".join(token.content for token in heading.children).lower()
            seen[re.sub(r"[^\w -]", "", text).replace(" ", "-")] += 1
    return {f"{name}-{n}" if n else name for name, count in seen.items() for n in range(count)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_its_heading(page):
    broken = [
        f"{os.path.relpath(file, ROOT)}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    readme = ROOT / "README.md"
    assert {*PAGES} - {file for file, _ in links(readme)} == {readme}
