"""What each column of a manifest means: by our names, by `--column`, or by users' common names."""

import re
from collections import defaultdict
from collections.abc import Sequence

from monai_triton.finding.found import ManifestLayout
from monai_triton.finding.manifest import columns
from monai_triton.finding.manifest.columns import CASE, IMAGE, REFERENCE, USE, places_of
from monai_triton.finding.manifest.sheet import SheetError, column_key


class ManifestHeader:
    """A manifest's columns, each known by its index. A doubt raises `SheetError`.

    Attributes:
        titles: The columns' names in the file.
        roles: The same, but with our name for a column of `--column`.
        case: The columns whose cells together name a case.
        use: The column that marks the rows to take, if there is one.
        facts: The columns that a draft has only for its reader.
    """

    def __init__(self, titles: list[str], layout: ManifestLayout) -> None:
        self.titles, stated = titles, defaultdict[str, list[int]](list)
        for role, name in layout.columns:
            if (found := places_of(name, titles)) is None:
                raise SheetError(f"it has no single column {name!r}; {self._listing}")
            stated[USE if role == "use" else role] += found
        taken = {column_key(role) for role in stated}
        self.roles = ["" if column_key(name) in taken else name for name in titles]
        case = stated.pop(CASE, [])
        for role, places in stated.items():
            if len(places) > 1:
                raise SheetError(f"only a case can have several columns, not {role}")
            for at in places:
                self.roles[at] = role
        self.keys = [column_key(name) for name in self.roles]
        self.case = case or [self._one(CASE, ({CASE}, *columns.OWN_CASE))]
        # A spreadsheet may make letters of the byte order mark before a draft's first column.
        self.use = self.column(*(key for key in self.keys if key.endswith(column_key(USE))))
        self.reference = self.column(REFERENCE)
        is_draft = column_key(USE) in map(column_key, titles)
        is_draft |= {"dicom_plane", columns.NOTE} <= set(titles)
        facts = set(map(column_key, columns.DRAFT_FACTS if is_draft else ()))
        self.facts = [at for at, title in enumerate(titles) if column_key(title) in facts]

    def column(self, *keys: str) -> int | None:
        """Return the one column that has any of these keys, if there is one."""
        places = [index for index, key in enumerate(self.keys) if key in keys]
        if len(places) > 1:
            names = " and ".join(repr(self.titles[index]) for index in places)
            raise SheetError(f"the columns {names} mean the same; rename one")
        return places[0] if places else None

    def numbered(self) -> list[int]:
        """Return the columns `image`, `image_2` and so on, in that order."""
        keys = {key for key in self.keys if re.fullmatch(rf"{IMAGE}\d*", key)}
        ordered = sorted(keys, key=lambda key: int(key.removeprefix(IMAGE) or -1))
        return [index for key in ordered if (index := self.column(key)) is not None]

    def images(self, channels: Sequence[str], *, in_pacs: bool) -> list[int]:
        """Return the column of each channel, or the one column that holds all the channels."""
        numbered = self.numbered()
        if numbered and len(channels) in (0, len(numbered)):
            return numbered
        keys = [column_key(name) for name in channels]
        named = [self.column(key, IMAGE + key) for key in keys]
        if len(numbered) == 1 and named[0] is None:
            named[0] = numbered[0]
        found = [index for index in named if index is not None]
        if len(numbered) <= 1 and found and len(set(found)) == len(channels):
            return found
        if len(numbered) == 1 and not any(key in self.keys for key in keys):
            return numbered  # one file may hold all the channels
        own = columns.OWN_UID if in_pacs else columns.OWN_IMAGE
        if not (numbered or found) and (len(channels) < 2 or len(self.likeliest(own)) == 1):
            return [self._one(IMAGE, own)]
        wanted = f"one column, {IMAGE}"
        if len(channels) > 1:
            wanted = f"a column for each of {', '.join(channels)}, so named or as image, image_2..."
        raise SheetError(f"the model needs {wanted}; {self._listing}")

    def likeliest(self, names: Sequence[set[str]]) -> list[int]:
        """Return the columns whose key is in the first of these sets that any is in."""
        found = ([at for at, key in enumerate(self.keys) if key in alike] for alike in names)
        return next(filter(None, found), [])

    def _one(self, role: str, names: Sequence[set[str]]) -> int:
        if len(places := self.likeliest(names)) == 1:
            return places[0]
        alike = " or ".join(repr(self.titles[at]) for at in places)
        doubt = f"its {role} may be in {alike}" if places else f"it has no column {role}"
        raise SheetError(f"{doubt}; say which it is with --column {role}=NAME; {self._listing}")

    @property
    def _listing(self) -> str:
        return "the header has " + ", ".join(repr(name) for name in self.titles if name)
