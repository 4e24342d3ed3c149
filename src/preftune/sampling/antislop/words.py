"""Text as words, and how common each is in its language."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping

import regex

from preftune.core.errors import InputError, did_you_mean

APOSTROPHES = "'\u2019"
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTERS = rf"[\w--[{_UNSPACED}]]+"
# A word, a possessive ending, or any other character. A script without spaces has a unit for each character.
UNIT = regex.compile(rf"[{APOSTROPHES}]s\b|{_LETTERS}(?:[{APOSTROPHES}](?!s\b){_LETTERS})*|\S", regex.V1 | regex.I)
_COMMON_FROM = 1e-3  # of all words: about a hundred in a language, such as "the" and "was"
_CUT_OTHERWISE = "ja", "ko", "zh"  # the lists of these count words that spaces do not part

Units = tuple[str, ...]


def folded(unit: str) -> str:
    """Normalise a word for comparison: one case, one apostrophe, and no extra dot on a Turkish i."""
    return unicodedata.normalize("NFC", unit).casefold().replace("\u2019", "'").replace("i\u0307", "i")


def units_of(text: str) -> Units:
    """Split a text into normalised words and punctuation marks."""
    return tuple(map(folded, UNIT.findall(text)))


def is_word(unit: str) -> bool:
    """Return whether a unit is a word, and not a number or a punctuation mark."""
    return unit[:1].isalpha()


def words_of(text: str) -> list[str]:
    """Return a text's normalised words."""
    return list(filter(is_word, units_of(text)))


class Language:
    """The word frequencies of one language."""

    def __init__(self, code: str) -> None:
        import wordfreq

        if code not in (known := wordfreq.available_languages()):
            raise InputError(
                f"antislop.language: there are no word frequencies for {code!r}. {did_you_mean(code, known)}"
            )
        self.code = code
        self.frequencies: Mapping[str, float] = wordfreq.get_frequency_dict(code)
        self.can_be_a_baseline = code not in _CUT_OTHERWISE

    def frequency(self, unit: str) -> float:
        """Return a word's frequency, or 0 if it is unknown. A form such as "c'est" is looked up by its parts."""
        if unit in self.frequencies or (unit.isascii() and unit.isalnum()) or not self.can_be_a_baseline:
            return self.frequencies.get(unit, 0)
        import wordfreq

        return wordfreq.word_frequency(unit, self.code)

    def is_content(self, unit: str) -> bool:
        """Return whether a unit is an uncommon word, which a writer could do without."""
        return is_word(unit) and self.frequency(unit) < _COMMON_FROM
