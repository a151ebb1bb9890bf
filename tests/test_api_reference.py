"""docs/api.md is up to date, and its source docstrings match the code."""

import doctest
import importlib
import inspect
import re
import runpy
from functools import cached_property, reduce
from itertools import chain
from types import SimpleNamespace

import pytest
from helpers import REPOSITORY_ROOT

import collator
import seqtag_dataset
from seqtag_dataset.core.options import OPTION_METADATA_BY_NAME

api = SimpleNamespace(**runpy.run_path(str(REPOSITORY_ROOT / "docs" / "make_api.py")))
PAGE_TEXT = api.OUTPUT_PATH.read_text("utf-8")


def import_object(name):
    parts = name.split(".")
    return reduce(getattr, parts, importlib.import_module(api.MODULE_BY_NAME[parts[0]]))


def get_documented_names(name, section):
    entries = api.parse_entries(api.parse_sections(name).get(section, ""))
    return [field_name for names in entries for field_name in names.split(", ")]


def test_api_page_matches_generated_page():
    assert api.render_page() == PAGE_TEXT, "run: python docs/make_api.py"


def test_every_public_name_has_entry_and_summary():
    assert {*seqtag_dataset.__all__, *collator.__all__} <= set(re.findall(r"### `(.+)`", PAGE_TEXT))
    assert [name for name in api.PUBLIC_NAMES if not api.parse_sections(name)[""]] == []


@pytest.mark.parametrize(
    "name",
    [name for name in api.PUBLIC_NAMES if api.format_signature(name) and name != "SeqTagConfig"],
)
def test_docstring_lists_arguments_and_return_value(name):
    target = import_object(name)
    signature = inspect.signature(target.__init__ if inspect.isclass(target) else target)
    arguments = [
        re.match(r"\**\w+", str(parameter))[0] for parameter in signature.parameters.values()
    ]
    assert get_documented_names(name, "Args") == [
        argument for argument in arguments if argument != "self"
    ]
    has_result = signature.return_annotation not in (None, "None")
    assert bool({"Returns", "Yields"} & api.parse_sections(name).keys()) == has_result


@pytest.mark.parametrize("name", api.RESULT_TYPE_MODULES)
def test_result_docstring_lists_all_fields(name):
    result_type = import_object(name)
    fields = set(chain.from_iterable(map(inspect.get_annotations, result_type.__mro__)))
    fields |= {
        name
        for name, value in vars(result_type).items()
        if isinstance(value, property | cached_property)
    }
    inherited = (
        set(get_documented_names("Entity", "Attributes")) if name == "ScoredEntity" else set()
    )
    # `Score.scored_rows` is an init-only argument, not a field.
    public_fields = {field for field in fields if field[0] != "_"} - {"scored_rows"}
    assert set(get_documented_names(name, "Attributes")) == public_fields - inherited


def test_every_corpus_option_is_documented_in_linked_section():
    config_functions = [
        name for name in api.PUBLIC_NAMES if "**config" in get_documented_names(name, "Args")
    ]
    assert config_functions
    for name in config_functions:
        assert "(docs/preprocessing.md#corpus-options)" in api.parse_sections(name)["Args"]
    text = (REPOSITORY_ROOT / "docs" / "preprocessing.md").read_text("utf-8")
    section = text.split("## Corpus options\n")[1].split("\n## ")[0]
    assert [name for name in OPTION_METADATA_BY_NAME if f"`{name}`" not in section] == []
    assert re.findall(r"(\w+): ", api.format_signature("SeqTagConfig")) == list(
        OPTION_METADATA_BY_NAME
    )


@pytest.mark.parametrize(
    "name", [name for name in api.PUBLIC_NAMES if "Example" in api.parse_sections(name)]
)
def test_docstring_example_passes_doctest(name, monkeypatch):
    monkeypatch.chdir(REPOSITORY_ROOT)
    source = api.parse_sections(name)["Example"]
    example = doctest.DocTestParser().get_doctest(
        source, {name: import_object(name)}, name, None, 0
    )
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed
