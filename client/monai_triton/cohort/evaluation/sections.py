"""What is said of one label, in the form that the terminal, the pages and the plots' files share."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from monai_triton.cohort.evaluation.plots import Plot
from monai_triton.cohort.overview import template
from monai_triton.formats.files import folded, plain_name
from monai_triton.formats.outputs.ours import PLOTS

_MOST_OPEN = 3  # with more sections, each one starts folded
_LONGEST_NAME = 120  # bytes, of each half of a file's name

TextTable = list[list[str]]  # a header and its lines, or nothing


@dataclass(frozen=True)
class Section:
    """A label's tables, remarks and plots."""

    title: str  # it also starts the names of its plots' files
    count: str  # how many cases its figures are of
    tables: Sequence[TextTable]
    remarks: Sequence[str]
    plots: Mapping[str, Plot | None] = field(default_factory=dict)  # by the end of a file's name

    @property
    def heading(self) -> str:
        """The title and the count."""
        return f"{self.title}: {self.count}"

    def lines(self) -> Iterator[str]:
        """Yield the section for a terminal."""
        yield self.heading
        for table in self.tables:
            widths = [max(map(len, column)) for column in zip(*table, strict=True)]
            for cells in table:
                yield "  " + "  ".join(map(str.ljust, cells, widths)).rstrip()
        yield from (f"  {remark}" for remark in self.remarks)


def render_page(name: str, sections: Sequence[Section], **values: object) -> str:
    """Fill a template that includes the sections. Their plots are inline, and need no script."""
    return template(name).render(sections=sections, unfolded=len(sections) <= _MOST_OPEN, **values)


def plot_files(sections: Sequence[Section]) -> dict[str, bytes]:
    """Return the file of each plot, by its name below the folder."""
    files, taken = {}, set[str]()
    for section in sections:
        start = _in_name(section.title.replace(" (", " ").replace(")", ""))
        for ending, plot in section.plots.items():
            if plot:
                marks = (f"~{number}" * (number > 1) for number in itertools.count(1))
                names = (f"{PLOTS}/{start}{mark}_{_in_name(ending)}.svg" for mark in marks)
                taken.add(folded(name := next(n for n in names if folded(n) not in taken)))
                files[name] = plot.svg(section.title).encode()
    return files


def _in_name(text: str) -> str:
    return plain_name(text).encode()[:_LONGEST_NAME].decode(errors="ignore")
