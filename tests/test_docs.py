"""Check the documentation's samples and links, and the package build."""

import doctest
import importlib
import shutil
import subprocess
import tarfile

import pytest
from doc_parsing import find_broken_links, is_equal_within_tolerance
from doc_samples import HUB_MODEL_PATTERN, find_output_mismatches, rewrite_outputs
from helpers import REPOSITORY_ROOT, run_python

PAGES = [
    *REPOSITORY_ROOT.glob("README.md"),
    *REPOSITORY_ROOT.glob("CONTRIBUTING.md"),
    *sorted(REPOSITORY_ROOT.glob("docs/*.md")),
]


def make_page_param(page):
    needs_hub = HUB_MODEL_PATTERN.search(page.read_text("utf-8"))
    return pytest.param(page, id=page.name, marks=[pytest.mark.downloads] if needs_hub else [])


@pytest.mark.parametrize("page", [make_page_param(page) for page in PAGES])
def test_sample_output_matches_page(page, thorough):
    if mismatches := find_output_mismatches(page, use_real_models=thorough):
        pytest.fail("\n\n".join(mismatches), pytrace=False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    assert find_broken_links(page) == []


def write_page(directory, *fences):
    page = directory / "page.md"
    page.write_text("".join(f"```{fence}\n```\n\n" for fence in fences), "utf-8")
    return page


@pytest.mark.parametrize(
    ("fences", "is_consistent"),
    [
        (["sh\nseq 4", "text output\n1\n...\n4"], True),
        (["sh\nseq 4", "text output\n1\n...\n3"], False),
        (["sh\nseq 4", "text output\n2\n..."], False),
        (["sh\nseq 4"], False),
        (["python\nn = 1", "python\nprint(n)", "text output\n2"], False),
        (["python\nprint('F1 91.50')", "text output trained\nF1 95.00"], True),
        (["python\nprint('F1 61.50')", "text output trained\nF1 95.00"], False),
        (
            [
                "text file=a.txt\nA B-X",
                "sh\nseqtag score a.txt a.txt | grep -c average",
                "text output\n2",
            ],
            True,
        ),
        (["sh\nseqtag check a.txt", "text output\nerror: a.txt: no such file or directory"], True),
    ],
)
def test_output_mismatch_is_detected(tmp_path, fences, is_consistent):
    assert (
        find_output_mismatches(write_page(tmp_path, *fences), use_real_models=True) == []
    ) is is_consistent


@pytest.mark.parametrize(
    "line", ["seqtag check --no-such sample_corpus", "false | cat", "make tset", "pip install .[x]"]
)
def test_failing_command_is_detected(tmp_path, line):
    with pytest.raises((AssertionError, subprocess.CalledProcessError)):
        find_output_mismatches(
            write_page(tmp_path, f"sh\n{line}", "text output trained\nerrors: 0 type")
        )


def test_tolerance_applies_to_numbers_only():
    assert is_equal_within_tolerance("[Oslo LOC]  0.99  100.00  7", "[Oslo LOC] 0.93   94.12  8")
    assert is_equal_within_tolerance("chance: +0.63, p = 0.749", "chance: -1.20, p = 0.310")
    for different_line in (
        "[Oslo ORG] 0.99 100.00 7",
        "[Oslo LOC] 0.5 100.00 7",
        "[Oslo LOC] 0.99 100.00 3",
    ):
        assert not is_equal_within_tolerance("[Oslo LOC] 0.99 100.00 7", different_line)


def test_rewrite_updates_numbers_and_preserves_ellipses(tmp_path):
    code = "sh\nprintf 'plan\\nF1 80.00\\nsaved\\n'"
    page = write_page(tmp_path, code, "text output\n...\nF1 5.00\n...", code, "text output\nold")
    rewrite_outputs(page)
    page_text = page.read_text("utf-8")
    assert "output\n...\nF1 80.00\n...\n```" in page_text
    assert "output\nplan\nF1 80.00\nsaved\n```" in page_text


def test_missing_anchor_or_file_is_detected(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# `a_b`, then C\n\n[x](#a_b-then-c) [y](page.md#then-c) ![z](none.png)\n")
    assert find_broken_links(page) == ["page.md#then-c", "none.png"]


@pytest.mark.parametrize(
    "module",
    [
        "core.answer_parser",
        "core.labels",
        "core.schemes",
        "metrics.scores",
        "core.sentence_splitting",
    ],
)
def test_docstring_examples(module):
    result = doctest.testmod(importlib.import_module(f"seqtag_dataset.{module}"))
    assert result.attempted and not result.failed


def test_sdist_and_wheel_contain_all_source_files(tmp_path):
    source = tmp_path / "source"
    for name in ("seqtag_dataset", "collator"):
        shutil.copytree(REPOSITORY_ROOT / name, source / name)
    for name in ("setup.cfg", "pyproject.toml", "MANIFEST.in", "README.md", "seqtag_dataset.py"):
        shutil.copy(REPOSITORY_ROOT / name, source)
    run_python("-m", "build", "--no-isolation", "--outdir", tmp_path, source)
    [sdist], [wheel] = tmp_path.glob("*.tar.gz"), tmp_path.glob("*.whl")
    with tarfile.open(sdist) as archive:
        assert any(name.endswith("/seqtag_dataset.py") for name in archive.getnames())
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")

    def list_package_files(root):
        return {
            path.relative_to(root)
            for name in ("seqtag_dataset", "collator")
            for path in (root / name).rglob("*")
            if path.suffix in (".py", ".typed")
        }

    assert list_package_files(tmp_path / "site") == list_package_files(REPOSITORY_ROOT)
