"""The parameters of a request."""

import json
import re
from collections.abc import Sequence
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, Json, PositiveInt, ValidationError

from monai_triton.core.errors import ScanError
from monai_triton.core.findings import split_codes
from monai_triton.core.report import MODES, Mode

# These pass unread: Triton's own parameters, which its clients set by themselves, the headers for
# tracing that Triton can be told to forward, and any name that begins with triton_ or x-.
_NOT_FOR_US = re.compile(
    "binary_data_output|headers|priority|sequence_(id|start|end)|timeout"
    "|traceparent|tracestate|(?i:triton_|x-).*"
)


class ScanParameters(BaseModel):
    """What may be asked of one model. Each description completes the error "NAME must be ..."."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    mode: Mode = Field("exact", description=f"one of {', '.join(MODES)}")
    keep_largest: bool | None = Field(None, description="true or false")
    labels: Json[list[str | int]] | None = Field(
        None, description='a JSON list, such as ["spleen"]'
    )
    probabilities: bool = Field(False, description="true or false")
    accept: str | None = Field(None, description="codes that are separated by commas")
    probe: bool = Field(False, description="true or false")

    def accepted(self, otherwise: Sequence[str] = ()) -> Sequence[str]:
        """Return the codes in `accept`. They are not checked, as a newer client may know more."""
        return otherwise if self.accept is None else split_codes(self.accept)


class ModelParameters(ScanParameters):
    """One of the models that a request names."""

    model: str = Field(pattern=r"^\w[\w.-]*$")  # which becomes the name of a folder
    version: PositiveInt | None = None


class RequestParameters(ScanParameters):
    """What a request may ask for."""

    models: Json[Annotated[list[ModelParameters], Field(min_length=1, max_length=100)]] | None = (
        Field(None, description='a JSON list of up to 100 models, such as [{"model": "total"}]')
    )

    @classmethod
    def parse(cls, text: str) -> "RequestParameters":
        """Read Triton's JSON. An unknown name is refused, so that no option is silently ignored."""
        given = {k: value for k, value in json.loads(text).items() if not _NOT_FOR_US.fullmatch(k)}
        try:
            parameters = cls.model_validate(given)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            if field := cls.model_fields.get(name):
                message = f"{name} must be {field.description}, got {given[name]!r}"
            else:
                message = f"there is no parameter {name!r}; there are {', '.join(cls.model_fields)}"
            raise ScanError(message, "parameter") from error
        if parameters.models and len(given) > 1:
            raise ScanError("with models, the other parameters go into each entry", "parameter")
        return parameters
