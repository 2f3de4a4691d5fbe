"""What a label's name means."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from pcaunet.cohort.case import Structure

_USUAL_NAMES: dict[Structure, str] = {
    "ignore": "background|bg",
    "gland": r"(whole ?)?(prostat[ae]?|gland)( ?(whole ?)?gland)?|wg|wp|foreground",
    "pz": r"(prostat[ae] )?(pz|peripheral( ?zone)?)( of( the)? prostate)?",
    "tz": r"(prostat[ae] )?(tz|cz|cg|tz ?cz|cz ?tz|afm?s|transition(al)?( ?zone)?|central( ?(zone|gland))?"
    r"|anterior fibromuscular stroma)( of( the)? prostate)?",
    "lesion": r"(index |dominant |prostate |(cs)?pca )?"
    r"(lesions?|tumou?r(roi)?|cancer|carcinoma|neoplasm|dil|(cs)?pca|gtv ?p?|isup|gleason|pi ?rads)"
    r"( (pz|tz|cz|left|right|l|r|dil|boost|primary))*",
}
_NUMBER_OR_SCAN = re.compile(r"\d+|\b(t2w?|mri?)\b")


def structure_of(names: tuple[str, ...], mapping: Mapping[str, Structure]) -> Structure | None:
    """The user's mapping, with * and ? as wildcards, comes before the usual names. Letter case never matters."""
    for name in map(str.casefold, names):
        for pattern in sorted(mapping, key=lambda pattern: pattern.casefold() != name):
            if pattern.casefold() == name or fnmatchcase(name, pattern.casefold()):
                return mapping[pattern]
    for name in names:
        words = " ".join(_NUMBER_OR_SCAN.sub(" ", re.sub(r"[\W_]", " ", name.casefold())).split())
        for structure, pattern in _USUAL_NAMES.items():
            if re.fullmatch(pattern, words):
                return structure
    return None
