"""A bar that counts long work, on a terminal and in a notebook. A pipe or a log gets none."""

import sys
from collections.abc import Generator, Iterable
from typing import TypeVar

from tqdm.auto import tqdm

_DELAY_S = 1.0  # work that is over at once shows no bar
_T = TypeVar("_T")


def counted(
    title: str, items: Iterable[_T], total: int | None, unit: str = "case"
) -> Generator[_T, None, None]:
    """Yield the items, with a bar that counts them and goes when they end."""
    shown = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    with tqdm(
        desc=title, total=total, unit=unit, leave=False, delay=_DELAY_S, disable=not shown
    ) as bar:
        for item in items:
            bar.update()
            yield item
