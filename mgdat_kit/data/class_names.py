"""Class names: matching across spellings, ordering and --class-map."""

import difflib
import functools
import re
from collections.abc import Collection, Mapping, Sequence

from mgdat_kit.utils.errors import InputError
from mgdat_kit.utils.files import normalize_name

PAPER_CLASSES = (  # in the order of the paper's Tables 2 to 4
    "vehicle", "storage-tank", "ship", "harbor", "airplane", "ground-track-field", "tennis-court",
    "basketball-court", "baseball-field", "bridge",
)  # fmt: skip
CLASS_SYNONYMS = {"baseballdiamond": "baseballfield", "harbour": "harbor", "aeroplane": "airplane"}
MIN_NAME_SIMILARITY = 0.85  # as difflib's ratio


@functools.cache
def normalize_class_name(name: str) -> str:
    """Return a key that is equal for "Storage tank", "storage_tank" and "storagetank"."""
    key = re.sub(r"[\s_-]", "", normalize_name(name))
    return CLASS_SYNONYMS.get(key, key)


def map_class_names(
    names: Sequence[str], class_map: Mapping[str, str], known_classes: Sequence[str] = ()
) -> dict[str, str]:
    """Return the class of each of `names` after applying `class_map`.

    A class is spelled as in `known_classes`, else as in the paper, else as at its first occurrence.
    """
    replacements = {normalize_class_name(old): new for old, new in class_map.items()}
    spellings = {normalize_class_name(name): name for name in [*PAPER_CLASSES, *known_classes]}
    classes = {}
    for name in names:
        mapped_name = replacements.get(normalize_class_name(name), name)
        classes[name] = spellings.setdefault(normalize_class_name(mapped_name), mapped_name)
    return classes


def sort_class_names(names: Collection[str]) -> list[str]:
    """Return the paper's classes in its order, followed by the others in alphabetical order."""
    other_names = sorted(set(names) - set(PAPER_CLASSES), key=normalize_class_name)
    return [name for name in PAPER_CLASSES if name in names] + other_names


def find_similar_class(name: str, classes: Sequence[str]) -> str | None:
    """Return the one of `classes` whose name is most similar to `name`, or None if none is close.

    Close names are near-identical ("ships", "ship"), or one ends the other ("plane", "airplane").
    """
    key = normalize_class_name(name)
    similarities = {}
    for class_name in classes:
        class_key = normalize_class_name(class_name)
        similarity = difflib.SequenceMatcher(None, key, class_key).ratio()
        if similarity >= MIN_NAME_SIMILARITY or key.endswith(class_key) or class_key.endswith(key):
            similarities[class_name] = similarity
    return max(similarities, key=similarities.__getitem__, default=None)


def check_class_map(
    class_map: Mapping[str, str], raw_class_names: Collection[str], classes: Collection[str] = ()
) -> None:
    """Reject a pair OLD=NEW unless OLD is in `raw_class_names` and NEW is in `classes`, if any."""
    for old, new in class_map.items():
        if normalize_class_name(old) not in map(normalize_class_name, raw_class_names):
            available_names = ", ".join(sorted(raw_class_names)) or "none (there are no labels)"
            raise InputError(
                f"--class-map {old}={new}: no class is called {old}. "
                f"The class names in the labels are: {available_names}"
            )
        if classes and normalize_class_name(new) not in map(normalize_class_name, classes):
            raise InputError(
                f"--class-map {old}={new}: {new} is not among the classes: {', '.join(classes)}"
            )
