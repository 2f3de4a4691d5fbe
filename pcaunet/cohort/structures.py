"""What a label's name means."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from pcaunet.cohort.case import Structure
from pcaunet.cohort.roles import plain

_PATTERNS: dict[Structure, str] = {
    "ignore": "background|bg",
    "lesion": r".*(lesion|tumou?r|cancer|carcinoma|pca$|gtv|isup|gleason|pirads).*",
    "pz": "(prostate)?(pz|peripheral(zone)?)",
    "tz": "(prostate)?(tz|cz|cg|tzcz|cztz|afs|afms|(transition|transitional|central)(zone|gland)?)",
    "gland": "(whole)?(prostate|gland|prostategland)|wg|foreground",
}


def structure_of(name: str, given: Mapping[str, Structure]) -> Structure | None:
    """The user's word comes first."""
    known = (kind for kind, pattern in _PATTERNS.items() if re.fullmatch(pattern, plain(name)))
    chosen = (
        kind for key, kind in given.items() if plain(key) == plain(name) or fnmatchcase(name.lower(), key.lower())
    )
    return next(chosen, None) or next(known, None)
