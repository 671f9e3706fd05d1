"""Whether two names of diseases are spellings of one name.

Diseases that differ often have names that hardly do (actinic keratosis and actinic elastosis), so
likeness of the whole says little. Names are compared word by word instead, and a word may differ
only in ways that do not carry meaning in medical Latin and Greek.
"""

import re
import unicodedata

Stems = tuple[str, ...]

_FILLERS = {"of", "the", "and", "et", "nos"}
_ONE_SOUND = [
    (r"[ao]e(?=.)", "e"),  # naevus, oedema
    (r"our(?=s?$)", "or"),  # tumour
    ("ph", "f"),
    ("y", "i"),
    ("k", "c"),
    ("z", "s"),
    (r"([aeiou])\1", r"\1"),
]
# Number, gender and case. What comes before them (-om-, -os-, -it-, -oid) names the disease.
# French -ite is left alone: cellulite is not cellulitis.
_INFLECTION = re.compile(r"((?<=om)ata|ous|u[ms]|(?<!it)e|[aei]s|[aios])$")
# Roots that one letter tells from another root: myxoma and myoma, dysplasia and dysphasia.
_ROOTS = re.compile(
    r"mix|m[ai]cro|in[ft]ra|e[cn][dt]o|plas|chondr|trof|neur|nefr|arthr|branch|peron|fasc|cist"
    r"|oid$|[eo]m$"
)
_NAMED_AFTER = re.compile(r"(syndrome?|disease|sign)s?|morbus|phenomenon|anomaly")
_SURNAME = re.compile(r"(er|mann?|s[eo]n|ton|b[eu]rg|stein|sk[iy]|off?|ov|orff?|ley|ett?)s?$")
_MEDICAL = re.compile(r"(u[ms]|[ai]s|ae?|i|ic|al|[aou]r|oid|ive|ed|ing|ion)$")
_SHORTEST_INFLECTED = 5
_SHORTEST_MISTYPED = 6


def stems(name: str) -> Stems:
    """The name's words, without case, accents, possessives, inflections or British spelling."""
    text = re.sub(r"'s\b|'", "", _without_acronym(_unaccented(name)))
    found = re.findall(r"[^\W\d_]+|\d+|[+<>≤≥?]|(?<=\d)-(?!\w)", text)  # CD30- is not CD30
    return tuple(_stem(word) for word in found if word not in _FILLERS)


def _unaccented(name: str) -> str:
    text = unicodedata.normalize("NFKD", name).casefold()
    return re.sub(r"[\u2019`]", "'", re.sub(r"[\u0300-\u036f]", "", text))


def same_eponyms(first: str, second: str) -> bool:
    """Whether each has the other's surnames letter for letter: Gardner is not Garner."""
    (names, words), (other_names, other_words) = _surnames(first), _surnames(second)
    return names <= other_words and other_names <= words


def _surnames(name: str) -> tuple[set[str], set[str]]:
    """The words that may be surnames, and all the words, without a possessive's s."""
    words = re.findall(r"[^\W\d_]+(?:'s?(?!\w))?", _without_acronym(_unaccented(name)))
    bare = {word: re.sub(r"s?('s?)?$", "", word) for word in words if word not in _FILLERS}
    named_after = any(map(_NAMED_AFTER.fullmatch, words))
    return {
        plain
        for word, plain in bare.items()
        if "'" in word
        or _SURNAME.search(word)
        or (named_after and not _NAMED_AFTER.fullmatch(word) and not _MEDICAL.search(word))
    }, set(bare.values())


def _without_acronym(text: str) -> str:
    """`squamous cell carcinoma (scc)`. Any other bracket may name a subtype, and stays."""
    if bracket := re.fullmatch(r"(.*)\((\w+)\)\s*", text):
        initials = [word[0] for word in re.findall(r"[\w']+", bracket[1]) if word not in _FILLERS]
        if len(initials) > 1 and "".join(initials) == bracket[2]:
            return bracket[1]
    return text


def _stem(word: str) -> str:
    if len(word) < 4 or word.isdigit() or re.fullmatch("[ivx]+[abc]?", word):
        return word  # types and grades: II, 2, B, IIIa
    inflected = len(word) >= _SHORTEST_INFLECTED or word.endswith("i")
    for pattern, sound in _ONE_SOUND:
        word = re.sub(pattern, sound, word)
    return _INFLECTION.sub("", word) if inflected else word


def unspaced(name: str) -> str:
    """`dermato-fibroma` is `dermatofibroma`."""
    return re.sub(r"(?<=[^\W\d])[\s_-]+(?=[^\W\d])", "", name.casefold())


def spelling_keys(name: Stems) -> set[str]:
    """Names that share a key differ at most in their spacing or in the order of their words."""
    name = tuple(map(_undoubled, name))
    if any(len(stem) < 3 or stem.isdigit() for stem in name):  # type 1, grade 2 is not 2, 1
        return {" ".join(name)}
    return {"".join(name), " ".join(sorted(name))}


def one_typo_apart(first: Stems, second: Stems) -> bool:
    """Whether just one word differs, by one slip inside it."""
    if len(first) != len(second):
        return False
    # A doubled letter is forgiven, but not beside a slip: rubella is not rubeola.
    pairs = zip(first, second, strict=True)
    differing = [(a, b) for a, b in pairs if _undoubled(a) != _undoubled(b)]
    return len(differing) == 1 and _is_slip(*sorted(differing[0], key=len))


def _undoubled(stem: str) -> str:
    return stem if len(stem) < 4 else re.sub(r"([^\divx])\1", r"\1", stem)


def _is_slip(short: str, long: str) -> bool:
    # Meaning sits at the ends of a word: a-typical, hyper-, -oma, -osis.
    if short[:2] != long[:2] or short[-1] != long[-1]:
        return False
    # Short roots have real neighbours: plan-ar and plant-ar, annul-ar and angul-ar.
    if len(re.sub(r"(ar|al|ic|om|os|it)$", "", long)) < _SHORTEST_MISTYPED:
        return False
    if _ROOTS.findall(short) != _ROOTS.findall(long):
        return False
    at = next((i for i, (a, b) in enumerate(zip(short, long, strict=False)) if a != b), len(short))
    short, long = short[at:], long[at:]
    if len(short) != len(long):
        return short == long[1:]
    swapped = short[:2] == long[1::-1] and short[2:] == long[2:]
    # One consonant for another makes a new root more often than a typo: hidro-, hygro-.
    alike = any({short[0], long[0]} <= set(letters) for letters in ("aeiou", "csx"))
    return swapped or (alike and short[1:] == long[1:])
