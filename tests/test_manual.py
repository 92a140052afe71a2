"""Every page's links, settings and command lines are real. Pages with more to check have their own tests."""

import re
import shlex
from pathlib import Path

import click
import pytest

from radixkv import cli
from radixkv.config import load
from radixkv.config.flags import server_flags
from radixkv.launch.__main__ import main as launch
from tests.launch.test_recipes import RECIPES

ROOT = Path(__file__).parents[1]
PAGES = {page: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
COMPATIBILITY = ROOT / "docs/compatibility.md"


def blocks(*languages):
    fence = rf"^ *```(?:{'|'.join(languages)})\n(.*?)```"
    return [
        pytest.param(block, id=f"{page.stem}-{number}")
        for page, text in sorted(PAGES.items())
        for number, block in enumerate(re.findall(fence, text, re.DOTALL | re.MULTILINE))
    ]


def anchors(text):
    titles = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    broken = []
    for page, text in PAGES.items():
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and anchor not in anchors(PAGES[target])):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
    readme = PAGES[ROOT / "README.md"]
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_manual_stays_under_26_000_words():
    assert sum(len(text.split()) for text in PAGES.values()) < 26_000


def test_every_source_file_that_a_page_names_exists():
    named = {name for text in PAGES.values() for name in re.findall(r"`(\w+(?:/\w+)+\.py)`", text)}
    assert "radixkv/cache/base.py" in named
    # Some are SGLang's.
    ours = sorted(name for name in named if not name.startswith("mem_cache/"))
    assert [
        name for name in ours if not (ROOT / name).exists() and not (ROOT / "radixkv" / name).exists()
    ] == []


def test_ci_runs_the_readmes_test_command():
    assert "```sh\ntests/run\n```" in PAGES[ROOT / "README.md"]
    assert re.search(r"^tests/run\b", (ROOT / ".ci/run").read_text(), re.MULTILINE)


def test_every_recipe_is_listed_with_its_status():
    rows = re.findall(
        r"^\| (\S+) \| [A-C] \| (?:Tested|Untested|Refused)", PAGES[COMPATIBILITY], re.MULTILINE
    )
    assert sorted(rows) == sorted(model.split("/")[1] for model in RECIPES)


@pytest.mark.parametrize("example", blocks("yaml"))
def test_every_settings_example_loads(example, tmp_path, monkeypatch):
    for name in re.findall(r"\$\{(\w+)\}", example):
        monkeypatch.setenv(name, name.lower())
    for name in re.findall(r"[\w-]+\.(?:txt|pem)", example):
        (tmp_path / name).write_text("Answer in one line.")
    (tmp_path / "example.yaml").write_text(example if "model:" in example else f"model: a/b\n{example}")
    assert server_flags(load(tmp_path / "example.yaml"), None)["model-path"]


@pytest.mark.parametrize("example", blocks("sh", "bash"))
def test_every_command_and_option_exists(example):
    start, quoted_or_plain = r"(?:python -m radixkv\.launch|(?<![\w/.-])radixkv) ", r"(?:'[^']*'|[^\n|>&])*"
    lines = re.findall(start + quoted_or_plain, example.replace("\\\n", ""))
    for words in (shlex.split(line, comments=True) for line in lines):
        command, words = (launch, words[3:]) if words[0] == "python" else (cli.main, words[1:])
        while isinstance(command, click.Group):
            command = command.get_command(click.Context(command), words.pop(0))
        context = click.Context(command, **command.context_settings)
        command.make_parser(context).parse_args(words)  # raises on an unknown option
        assert [word for word in words if word.startswith("configs/") and not (ROOT / word).exists()] == []
