"""The `crop` of a model's YAML file: the labels of a served model, around which this one runs."""

from pydantic import ValidationError

from monai_triton_server.plan.stored import StageUse, Vicinity
from monai_triton_server.sources.base import ServedName, StageSource
from monai_triton_server.sources.one_file.lines import YamlValue

_KEYS = ("model", "version", "labels", "margin_mm")
_MARGIN_MM = 20
_EXAMPLE = "as in `crop: {model: total_3mm, labels: [liver], margin_mm: 20}`"


def stage_of(crop: YamlValue) -> StageSource:
    """Return the stage that the setting names."""
    given = crop.entries()
    for key, value in given.items():
        if key not in _KEYS:
            raise value.unknown(key, "a setting of crop", _KEYS)
    model, version, labels, margin = map(given.get, _KEYS)
    names = tuple(label.text() for label in labels.items()) if labels else ()
    if not (model and names):
        raise crop.mistake(f"crop needs a served model and some of its labels, {_EXAMPLE}")
    if version and not (version.text().isdecimal() and int(version.text())):
        raise version.mistake(f"version takes a number from 1 on, and not {version.text()}")
    try:
        margin_mm = margin.text().removesuffix("mm") if margin else _MARGIN_MM
        around = Vicinity.model_validate({"labels": names, "margin_mm": margin_mm})
    except ValidationError as error:
        at = margin or crop
        raise at.mistake(f"margin_mm takes one number from 0 to under 1000, {_EXAMPLE}") from error
    served = ServedName(model.text(), int(version.text()) if version else None)
    return StageSource(served, StageUse(crop=around))
