import inspect
import re

import pytest
from pydantic import BaseModel

import attune

PUBLIC_NAMES = sorted(attune.__all__)
FUNCTIONS = [getattr(attune, name) for name in PUBLIC_NAMES if inspect.isfunction(getattr(attune, name))]


def get_documented_names(definition, section):
    """Return the entry names in a docstring's `section`."""
    match = re.search(rf"^{section}:\n((?:    .*\n?)+)", inspect.getdoc(definition), re.MULTILINE)
    return re.findall(r"^    (\w+):", match[1], re.MULTILINE) if match else []


@pytest.mark.parametrize("function", [*FUNCTIONS, attune.Bundle.load], ids=lambda function: function.__name__)
def test_public_function_documents_arguments_result_and_exceptions(function):
    assert get_documented_names(function, "Args") == list(inspect.signature(function).parameters)
    assert "\nReturns:\n" in inspect.getdoc(function)
    assert get_documented_names(function, "Raises")


@pytest.mark.parametrize("name", [name for name in PUBLIC_NAMES if inspect.isclass(getattr(attune, name))])
def test_public_class_documents_its_fields(name):
    public_class = getattr(attune, name)
    if issubclass(public_class, BaseModel):
        fields = [key for key, field in public_class.model_fields.items() if not field.description]
    else:
        fields = [key for key in inspect.get_annotations(public_class) if not key.startswith("_")]
    assert public_class.__doc__
    assert set(fields) <= set(get_documented_names(public_class, "Attributes"))


def test_every_computing_function_takes_a_device():
    without_device = {f.__name__ for f in FUNCTIONS if "device" not in inspect.signature(f).parameters}
    assert without_device == {"check", "simulate_study", "wrap_classifier"}


@pytest.mark.parametrize("device", ["gpu", "cuda:99"])
def test_predict_rejects_invalid_or_missing_device(trained_study, device):
    with pytest.raises(attune.AttuneError, match=device):
        attune.predict(trained_study.model, trained_study.cohorts["north"], device=device)
