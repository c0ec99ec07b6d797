import pytest

from attune.errors import ArgumentError
from attune.schema.control_class import detect_control_class, resolve_control_class


@pytest.mark.parametrize(
    ("control", "others"),
    [
        ("NONDEMENTED", ["DEMENTED", "CONVERTED"]),
        ("Non-demented", ["Demented"]),
        ("CU", ["AD", "MCI"]),
        ("CN", ["AD"]),
        ("HEALTHY CONTROL", ["DISEASE CONTROL"]),
        ("cognitively_normal", ["ABNORMAL"]),
        ("NORMAL", ["NORMAL PRESSURE HYDROCEPHALUS"]),
        ("0.0", ["0.5", "1.0"]),
        ("NO MS", ["MS"]),
        ("C", ["P"]),
    ],
)
def test_detect_control_class_recognizes_conventional_names(control, others):
    assert detect_control_class([*others, control]) == control


@pytest.mark.parametrize(
    "classes", [("AD", "FTD"), ("A", "B", "C"), ("1", "2"), ("CN", "HC", "AD"), ("F", "M")]
)
def test_detect_control_class_does_not_guess(classes):
    assert detect_control_class(classes) is None


def test_resolve_control_class_prefers_and_validates_explicit_name():
    assert resolve_control_class(("CN", "SPOUSE"), "spouse") == "SPOUSE"
    with pytest.raises(ArgumentError, match="one of CN, AD, got 'HC'"):
        resolve_control_class(("CN", "AD"), "HC")
