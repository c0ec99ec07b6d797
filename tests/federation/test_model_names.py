import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from attune.federation.protocol.model_names import MODEL_NAME_PATTERN, ModelTask


@pytest.mark.parametrize(
    ("task", "expected"),
    [(ModelTask(classes=("CN", "AD")), "ad-cn"), (ModelTask(target="MMSE score"), "mmse-score")],
)
def test_default_name_lists_classes_or_target(task, expected):
    assert task.default_name == expected


@given(st.lists(st.text(max_size=80), min_size=2, max_size=5))
def test_default_name_is_valid_and_ignores_class_order(classes):
    task, reversed_task = ModelTask(classes=classes), ModelTask(classes=classes[::-1])
    assert re.fullmatch(MODEL_NAME_PATTERN, task.default_name)
    assert (task.default_name, task.matches(reversed_task)) == (reversed_task.default_name, True)


def test_classes_outside_ascii_get_distinct_names():
    assert (
        ModelTask(classes=("健康", "認知症")).default_name != ModelTask(classes=("健康", "腫瘍")).default_name
    )


@pytest.mark.parametrize(("column", "expected"), [(None, True), ("Dementia", True), ("tumor", False)])
def test_label_column_distinguishes_tasks_with_equal_classes(column, expected):
    task = ModelTask(classes=("0", "1"), label_column="dementia")
    assert task.matches(task.replace(label_column=column)) is expected
