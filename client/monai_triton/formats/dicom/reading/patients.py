"""Whether two DICOM files may be of one patient, and of one visit."""

import re
from dataclasses import dataclass

_PLACEHOLDER = re.compile(
    r"(anon[a-z]*|deident[a-z]*|unknown|none|patient|removed|test|no|name|id|john|jane|doe|0|x)*"
    r"(1234\d*)?"
)


@dataclass(frozen=True, slots=True)
class Patient:
    """What a header says of its patient and visit."""

    id: str
    traits: tuple[str, ...]  # the name first. Any may be empty, which contradicts nothing

    @classmethod
    def of(cls, id: str, name: str, *others: str) -> "Patient":
        """The name is compared in any case, and without its empty parts."""
        return cls(id, (name.partition("=")[0].rstrip("^ ").casefold(), *others))

    @property
    def nameless(self) -> bool:
        """Whether the ID and the name are both an anonymiser's placeholders."""
        texts = (re.sub(r"[\W_]", "", text.casefold())[:24] for text in (self.id, self.traits[0]))
        return all(map(_PLACEHOLDER.fullmatch, texts))

    def may_be(self, other: "Patient") -> bool:
        """Whether nothing that both state differs."""
        pairs = zip(self.traits, other.traits, strict=True)
        return self.id == other.id and all(a == b or not (a and b) for a, b in pairs)

    def merged(self, other: "Patient") -> "Patient":
        """All that either of the two states."""
        pairs = zip(self.traits, other.traits, strict=True)
        return Patient(self.id, tuple(mine or theirs for mine, theirs in pairs))
