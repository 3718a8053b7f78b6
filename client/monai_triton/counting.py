"""A bar that counts long work, on a terminal and in a notebook. A pipe or a log gets none."""

import sys
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm.auto import tqdm

from monai_triton.allowance import scans_at_once, usable_cores

_DELAY_S = 1.0  # work that is over at once shows no bar
_T = TypeVar("_T")
_R = TypeVar("_R")


def counted(
    title: str, items: Iterable[_T], total: int | None, unit: str = "case"
) -> Generator[_T, None, None]:
    """Yield the items, with a bar that counts them and goes when they end."""
    shown = _in_notebook() or bool(sys.stderr and sys.stderr.isatty())
    with tqdm(
        desc=title, total=total, unit=unit, leave=False, delay=_DELAY_S, disable=not shown
    ) as bar:
        for item in items:
            bar.update()
            yield item


def each_case(title: str, work: Callable[[_T], _R], cases: Collection[_T]) -> Iterator[_R]:
    """Yield the work's result for each case, in order. Cores and memory limit how many run at once."""
    pool = ThreadPoolExecutor(min(scans_at_once(2), usable_cores()))
    try:
        yield from counted(title, pool.map(work, cases), len(cases))
    finally:
        pool.shutdown(cancel_futures=True)


def _in_notebook() -> bool:
    """A program may import IPython without running in it, so ask for the shell's kernel."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
