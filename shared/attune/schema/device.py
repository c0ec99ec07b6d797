"""The type of a `device` option or config key. `attune.utils.device` resolves it."""

from typing import Annotated

from pydantic import AfterValidator

from attune.utils.device import validate_device_name

DeviceName = Annotated[str, AfterValidator(validate_device_name)]
