"""The names of integer labels, from datasets' features as a file or a dataset card stores them."""

from collections.abc import Iterator, Mapping
from typing import Any

ClassNames = dict[str, list[str]]
"""By column, or by `column.field` for a field of a column of objects."""


def find_class_names(features: Mapping[str, Any]) -> ClassNames:
    """`features` is in the JSON form of `Features.to_dict`."""
    return {
        key: names
        for column, feature in features.items()
        for key, names in _iterate_class_names(feature, column)
    }


def _iterate_class_names(feature: Any, key: str) -> Iterator[tuple[str, list[str]]]:
    if isinstance(feature, list):
        feature = feature[0] if feature else None
    if not isinstance(feature, dict):
        return
    if feature.get("_type") == "ClassLabel":
        names = list(map(str, feature.get("names") or ()))
        # `ClassLabel(num_classes=3)` stores the ids as its names.
        if names != list(map(str, range(len(names)))):
            yield key, names
    elif "_type" in feature:
        yield from _iterate_class_names(feature.get("feature"), key)
    else:
        for field_name, field_feature in feature.items():
            yield from _iterate_class_names(field_feature, f"{key}.{field_name}")


def convert_card_feature(card_feature: Any) -> Any:
    """Convert a feature, or a list of named ones, from a card's YAML form to the JSON form."""
    if isinstance(card_feature, list):
        return {str(field["name"]): convert_card_feature(field) for field in card_feature}
    if not isinstance(card_feature, dict):
        return None
    if "class_label" in card_feature:
        names = card_feature["class_label"].get("names") or []
        if isinstance(names, dict):
            name_by_id = {int(label_id): name for label_id, name in names.items()}
            names = [name_by_id[label_id] for label_id in range(len(names))]
        return {"_type": "ClassLabel", "names": names}
    container_keys = ("dtype", "list", "large_list", "sequence", "struct")
    return convert_card_feature(next(filter(None, map(card_feature.get, container_keys)), None))
