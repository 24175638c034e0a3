"""Select the classes that a new model treats as equipment, so that reports do not list them as findings.

Box containment alone is insufficient, because a large stain also contains small ones. A wrong selection would hide a
defect, so the class's name must also denote equipment, with no other word except a neutral qualifier.
"""

import re
import shlex
from collections.abc import Collection, Sequence
from typing import NamedTuple

from sa_yolo.core.equipment import find_equipment_classes
from sa_yolo.core.instances import LabelledImage
from sa_yolo.io.directory import normalize_case
from sa_yolo.io.tables import escape_control_characters

NO_EQUIPMENT = "none"
_EQUIPMENT_NOUNS = re.compile(
    r"(insulator|isolator|transformer|bushing|tower|pylon|pole|crossarm|conductor|cable|wire|damper|spacer|clamp"
    r"|arrest[eo]r|breaker|disconnector|switchgear|capacitor|reactor|radiator|conservator|tank|valve|flange|pipe"
    r"|pipeline|pump|cabinet|panel|blade|turbine|equipment|asset|string|disc|disk"
    r"|aislador|isolador|isolateur|isolatore|transformador|transformateur|transformator|trafo|mast|poste|torre)(e?s)?"
    r"|绝缘子串?|变压器|套管|杆塔|изолятор|трансформатор"
)
_NEUTRAL_WORDS = re.compile(
    r"glass|porcelain|ceramic|polymer|composite|suspension|tension|strain|pin|post|power|distribution|transmission"
    r"|utility|electric(al)?|circuit|surge|solar|wind|wood(en)?|steel|concrete|main|big|large|small|whole|body"
    r"|good|normal|healthy|intact|ok|kv"
)


class EquipmentSelection(NamedTuple):
    class_names: list[str]
    messages: list[str]


def select_equipment(
    images: Sequence[LabelledImage], class_names: list[str], settled_names: Collection[str] = ()
) -> EquipmentSelection:
    """Return the classes that are evidently equipment, and a message for each class whose boxes contain other boxes.

    Args:
        images: The labelled images.
        class_names: Their classes.
        settled_names: Classes that are never selected, because an earlier model reports them as defects.
    """
    containers = [class_names[label] for label in find_equipment_classes(images)]
    selected = [name for name in containers if name not in settled_names and _is_equipment_name(name)]
    if len(selected) == len(class_names):
        selected = []
    return EquipmentSelection(selected, [_describe_class(name, name in selected) for name in containers])


def _is_equipment_name(name: str) -> bool:
    words = re.findall(r"[^\W\d_]+", normalize_case(re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name)))
    nouns = [word for word in words if not _NEUTRAL_WORDS.fullmatch(word)]
    return bool(nouns) and all(map(_EQUIPMENT_NOUNS.fullmatch, nouns))


def _describe_class(name: str, is_selected: bool) -> str:
    if is_selected:
        return (
            f"`fit` treats {name!r} as equipment, because of its name and because its boxes contain other classes' "
            f"boxes. Reports count it, and do not list it as a finding. If it is a defect, train with "
            f"--data.equipment {NO_EQUIPMENT}."
        )
    return (
        f"The {name!r} boxes contain other classes' boxes, but it stays a defect. If it is equipment, train with "
        f"--data.equipment {shlex.quote(escape_control_characters(name))}, so that reports do not list it as a finding."
    )
