import re

from helpers import FIXTURES_DIRECTORY, REPOSITORY_ROOT


def test_map_recipe_accepts_first_batch_without_entities():
    page = (REPOSITORY_ROOT / "docs" / "recipes.md").read_text(encoding="utf-8")
    [code] = [
        block
        for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL)
        if "texts.map" in block
    ]
    code = code.replace('"dslim/bert-base-NER"', repr(str(FIXTURES_DIRECTORY / "tagger-format-2")))
    code = code.replace('{"text": [', '{"text": [""] * 1000 + [')
    namespace = {}
    exec(code, namespace)
    entities = namespace["tagged"][:]["entities"]
    assert not any(entities[:1000]) and any(entities[1000:])
    assert entities == list(namespace["tagger"].predict(namespace["texts"][:]["text"]))
