"""The conditions in a rule of `--series`, such as `number=2..5` or `not description=scout`."""

import calendar
import datetime
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

RULE_FORMS = (
    "a UID, all, most-slices, thinnest, modality=CT, description=TEXT, number=N, volume=N, "
    "thickness<=3 or date>=2024-01-31, also with 'not' or 'or'"
)
UID = r"\d+(?:\.\d+)+"
_NAMES = "uid|modality|description|number|volume|thickness|date"
_START = rf"(?:not\s+)?(?:{_NAMES})\s*(?:!=|[<>=])"
# A description may hold any text, so only a whole further condition ends it.
_OR = re.compile(rf"\s+or\s+(?={_START})", re.I)
_CONDITION = re.compile(
    rf"\s*(not\s+)?(?:({_NAMES})\s*(!=|<=|>=|[<>=])|(?={UID}))(.*)", re.I | re.S
)
_VALUES = re.compile(r"\s+or\s+|[,|]", re.I)
_DATE = re.compile(r"(\d{4})(?:-(\d\d)(?:-(\d\d))?|(\d\d)(\d\d))?")

_Span = tuple[float, float]  # the least and the most that a value stands for


@dataclass(frozen=True)
class Condition:
    """A test of one attribute of a series."""

    name: str
    text: str  # what follows the comparison
    negated: bool
    test: Callable[[Any], bool]

    def holds(self, value: object) -> bool:
        """Return whether the value passes. None, for a lacking attribute, passes only a `not`."""
        return (value is not None and self.test(value)) != self.negated


def parse_conditions(rule: str) -> list[Condition]:
    """Return the conditions of which a series must meet one. Raise ValueError for a bad rule."""
    parts = _OR.split(rule)
    try:
        conditions = [_condition(part) for part in parts]
    except ValueError as error:
        raise ValueError(f"{error}; got {rule!r}") from None
    for (part, _), (_, following) in pairwise(zip(parts, conditions, strict=True)):
        if part.lstrip().lower().startswith("not") and not following.negated:
            raise ValueError(
                f"{rule!r} can be read in two ways; to leave out both, give each a 'not' rule of "
                "its own, and otherwise put the 'not' part last"
            )
    return conditions


def _condition(text: str) -> Condition:
    if not (match := _CONDITION.fullmatch(text)):
        raise ValueError(f"a series rule is {RULE_FORMS}")
    name, sign, value = (match[2] or "uid").lower(), match[3] or "=", match[4]
    negated = bool(match[1]) != (sign == "!=")
    if name != "description" and re.search(r"\sand\s", value, re.I):
        raise ValueError("for 'and', give each part as a rule of its own")
    sign, values = sign.lstrip("!"), [part.strip() for part in _VALUES.split(value)]
    if not value or (name != "description" and not all(values)):
        raise ValueError(f"a value of {name} is missing")
    if name in _SPANS:
        return Condition(name, value, negated, _within(name, sign, value, values))
    if sign != "=":
        raise ValueError(f"{name} is compared with = or !=")
    if name == "description":
        return Condition(name, value, negated, lambda it: value.casefold() in it.casefold())
    if not all(re.fullmatch(r"[\w.-]+" if match[2] else UID, each) for each in values):
        raise ValueError(f"a series rule is {RULE_FORMS}")
    wanted = {each.upper() for each in values}
    return Condition(name, value, negated, lambda it: it.upper() in wanted)


def _within(name: str, sign: str, text: str, values: list[str]) -> Callable[[float], bool]:
    if name == "thickness" and re.search(r"\d,\d", text):
        raise ValueError("a thickness has a decimal point, and several are parted by 'or'")
    if sign == "=":
        spans = [span_of(name, value) for value in values]
        return lambda it: any(least <= it <= most for least, most in spans)
    least, most = _SPANS[name](text.strip())
    return {
        "<": lambda it: it < least,
        "<=": lambda it: it <= most,
        ">": lambda it: it > most,
        ">=": lambda it: it >= least,
    }[sign]


def span_of(name: str, text: str) -> _Span:
    """Return the ends of a value or a range. A date is the number YYYYMMDD."""
    dashed = r"(\d{4}|\d{8})-(\d{4}|\d{8})" if name == "date" else r"([\d.]+)\s*-\s*(.+)"
    ends = re.fullmatch(r"(.*?)\s*\.\.\s*(.*)", text) or re.fullmatch(dashed, text)
    if not (ends and any(ends.groups())):
        return _SPANS[name](text)
    least = _SPANS[name](ends[1])[0] if ends[1] else -math.inf
    most = _SPANS[name](ends[2])[1] if ends[2] else math.inf
    if least > most:
        raise ValueError(f"the range {text} ends before it starts")
    return least, most


def _whole_number(text: str) -> _Span:
    if not text.isdecimal():
        raise ValueError(f"{text!r} is not a whole number")
    return int(text), int(text)


def _millimetres(text: str) -> _Span:
    if not (match := re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:mm)?", text)):
        raise ValueError(f"{text!r} is not a thickness in mm")
    return float(match[1]), float(match[1])


def _days(text: str) -> _Span:
    """Return the first and the last day of a year, a month or a day."""
    if not (match := _DATE.fullmatch(text)):
        raise ValueError(
            "a date is written as 2024-01-31, 2024-01 or 2024, and a range as 2023..2024-06; "
            "date=first and date=latest are rules of their own"
        )
    year, *rest = (int(part) for part in match.groups() if part)
    try:
        first = datetime.date(year, *(*rest, 1, 1)[:2])
    except ValueError:
        raise ValueError(f"there is no date {text}") from None
    month = first.month if rest else 12
    day = first.day if len(rest) == 2 else calendar.monthrange(year, month)[1]
    return year * 10_000 + first.month * 100 + first.day, year * 10_000 + month * 100 + day


_SPANS = {
    "number": _whole_number,
    "volume": _whole_number,
    "thickness": _millimetres,
    "date": _days,
}
