"""The text that a spreadsheet shows for a cell's value, in no country's particular way."""

import datetime
import re

_UNSHOWN = re.compile(r"\[[^\]]*\]|[_*].")  # colours and locales; padding
_TOKEN = re.compile(r'"[^"]*"|\\.|\[[^\]]*\]|[_*].|General|.', re.I | re.S)
_DIGITS = ("0", "#", "?")


def shown(value: object, number_format: str) -> str:
    """Return a cell's text. A date is YYYY-MM-DD, and no number is rounded."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    tokens = [t for t in _TOKEN.findall(number_format) if not _UNSHOWN.fullmatch(t)]
    tokens = tokens[: tokens.index(";")] if ";" in tokens else tokens
    if isinstance(value, datetime.datetime):
        with_time = value.time() != datetime.time() and {"h", "H"}.intersection(tokens)
        return value.isoformat(" ", "seconds") if with_time else value.date().isoformat()
    if isinstance(value, int | float):
        return _number(value, tokens)
    if "@" not in tokens:  # where a format puts a cell's text
        return str(value)
    return "".join(str(value) if token == "@" else _literal(token) for token in tokens)


def _number(value: float, tokens: list[str]) -> str:
    """Apply a format such as `000`, `"P"00-00`, `0.00` or `0%`."""
    places = [at for at, token in enumerate(tokens) if token in _DIGITS or token == "General"]
    scaled = value * 100 if "%" in tokens else value
    whole, _, decimals = f"{abs(scaled):.15g}".partition(".")
    if not places or "e" in whole + decimals or {"E", "e", "?"}.intersection(tokens[: places[-1]]):
        return f"{value:.15g}"
    point = tokens.index(".") if "." in tokens[: places[-1]] else places[-1] + 1
    places = [at for at in places if at < point]
    digits = list(whole.zfill(tokens[:point].count("0")))
    # The digits fill their places from the right, and the first place takes any that are left.
    parts = [_literal(token) for token in tokens[:point]]
    for at in reversed(places):
        parts[at] = digits.pop() if digits else ""
    parts.insert(places[0] if places else point, "".join(digits))
    decimals = decimals.ljust(tokens[point:].count("0"), "0")
    ending = (_literal(token) for token in tokens[point:] if token not in (*_DIGITS, "."))
    return "".join(["-" * (value < 0), *parts, f".{decimals}" * bool(decimals), *ending])


def _literal(token: str) -> str:
    """Return what a format's token stands for. The comma that groups thousands is left out."""
    return "" if token == "," else token[1:-1] if token[0] == '"' else token[-1]
