"""The site and the reports that the real book builds."""

import ast
import json
import re

import pytest

SUBMITTED_FILES = ["loss.py", "loss_report.json", "loss_report.md"]


def test_the_committed_files_are_what_the_build_writes(built_project):
    assert set(SUBMITTED_FILES) <= set(built_project.before)
    assert built_project.take_snapshot() == built_project.before


def test_the_site_and_reports_follow_the_chapters(whole_project, built_project):
    for chapter in whole_project.root.glob("docs/*/*.md"):
        if not re.match("0[1-6]-", chapter.name):
            chapter.unlink()
    whole_project.drop_nav()
    whole_project.replace("mkdocs.yml", "strict: true", "strict: false")  # for links
    whole_project.edit_chapter("01-logits.md", "\nVOCAB = ", "\nVOCAB = 1 + ")
    whole_project.make("report")
    report = json.loads(whole_project.read("loss_report.json"))
    previous = json.loads(built_project.read("loss_report.json"))
    assert report["vocab_size"] == previous["vocab_size"] + 1
    perplexity = f"{report['masked_perplexity']:.4f}"
    for path in ("loss_report.md", "site/06-report.html", "site/ja/06-report.html"):
        assert perplexity in whole_project.read(path)
        assert perplexity not in built_project.read(path)


def test_both_editions_have_the_same_anchors(built_project):
    def read_heading_ids(path):
        return re.findall(r'<h[1-6] id="([^"]+)"', built_project.read(path))

    for page in (built_project.root / "site/ja").glob("*.html"):
        assert read_heading_ids(page) == read_heading_ids(f"site/{page.name}"), (
            page.name
        )


@pytest.mark.parametrize("directory", ["site", "site/ja"])
def test_the_index_leads_to_every_definition(built_project, directory):
    index = built_project.read(f"{directory}/definitions.html")
    links = {name: page for page, name in re.findall(r'href="([^"#]+)#([^"]+)"', index)}
    root = built_project.root
    for file in (root / "loss.py", *root.glob("pplmeter/core/*.py")):
        module = ".".join(file.relative_to(root).with_suffix("").parts)
        for node in ast.parse(built_project.read(file)).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                anchor = f"{module.removesuffix('.__init__')}.{node.name}"
                page = built_project.read(f"{directory}/{links[anchor]}")
                assert re.search(f'id="{anchor}".*>{node.name}<', page)
    assert "loss.VOCAB" in links
