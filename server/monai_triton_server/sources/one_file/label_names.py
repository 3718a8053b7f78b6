"""The names that the file gives the network's classes."""

import re

from monai_triton_server.plan import compiler, labels
from monai_triton_server.plan.ops.decoding import Argmax
from monai_triton_server.plan.stored import PipelineSpec
from monai_triton_server.sources.one_file.lines import YamlValue

_BACKGROUND = "background"
# What people call the rest of a scan. Beside other sigmoid channels, each could be a structure.
_THE_REST = re.compile(
    r"(others?|rest|outside|exterior|air|normal|healthy|negative|unknown|default|zero)( tissue)?"
    r"|everything else|(class ?|label ?)?0|not? .+|non ?(?!enh)\w+"
)
_SIGMOID = (
    "If each output is a structure, and they may overlap, set postprocessing to "
    "[Activationsd: {sigmoid: true}, Invertd: {nearest_interp: false}, AsDiscreted: {threshold: 0.5}]."
)


def by_number(value: YamlValue, classes: int, argmax: bool) -> dict[int, str]:
    """Return the names by class. The file may have a list, `number: name` or `name: number`."""
    if not value:
        return {}

    def is_background(name: str, last: int) -> bool:
        has_one = last >= classes - 1 if argmax else last >= classes
        words = re.sub(r"[\W_]+", " ", name.casefold()).strip()
        return labels.is_background(name) or bool(has_one and _THE_REST.fullmatch(words))

    if value.is_list or value.is_text:
        listed = [item.text() for item in value.items()]
        structures = listed[1:] if listed and is_background(listed[0], len(listed) - 1) else listed
        return dict(enumerate([_BACKGROUND, *structures]))
    found: dict[int, str] = {}
    for key, entry in value.entries().items():
        number, name = (key, entry.text()) if key.isdecimal() else (entry.text(), key)
        if not number.isdecimal() or not name:
            raise entry.mistake("labels go by their numbers, as in {1: spleen, 2: liver}")
        if found.setdefault(int(number), name) != name:
            raise entry.mistake(f"{found[int(number)]} and {name} are both label {number}")
    if 0 not in found or is_background(found[0], classes if argmax else max(found)):
        found[0] = _BACKGROUND
    return found


def check(value: YamlValue, names: dict[int, str], spec: PipelineSpec) -> None:
    """Raise if a structure that the file names could never be in a mask."""
    classes, decoding = spec.network.out_channels, compiler.compile_decoding(spec.postprocessing)
    first = (labels.places(decoding, classes) or {}).get(0)
    drops_first = Argmax() in decoding and not (first and first.value)
    if drops_first and names[0] != _BACKGROUND:
        raise value.mistake(
            f"class 0 is named {names[0]}, but the argmax makes it the background, so no mask "
            f"would show it. {_SIGMOID} If class 0 is the background, call it that, and number the "
            "structures from 1."
        )
    used = {label.name for label in spec.labels}
    for number, name in names.items():
        if name not in used and number >= classes:
            values = ", ".join(str(label.value) for label in spec.labels)
            cure = "To give labels other values, end postprocessing with MapLabelValued."
            if drops_first and names.keys() == set(range(classes + 1)):
                cure = (
                    f"The argmax makes class 0 the background. {_SIGMOID} If {names[1]} is the "
                    "background, call it that."
                )
            raise value.mistake(
                f"{name} is label {number}, but the network's {classes} channels give {values}. {cure}"
            )
