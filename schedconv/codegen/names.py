"""Turns users' names into C identifiers, and their text into comments, so that neither can become code."""

import re
import unicodedata
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from .helpers import HELPERS

_KEYWORDS = """alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl concept const
const_cast consteval constexpr constinit continue co_await co_return co_yield decltype default delete do double
dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable namespace new
noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires restrict
return short signed sizeof static static_assert static_cast struct switch template this thread_local throw true try
typedef typeid typename typeof union unsigned using virtual void volatile while xor xor_eq"""
_BUILT_IN = """threadIdx blockIdx blockDim gridDim warpSize arena bulk_copy bulk_store mma wgmma
memcpy assert offsetof errno linux unix NULL
NAN INFINITY stdin stdout stderr BUFSIZ CSIGNAL MAXFLOAT NFDBITS NZERO math_errhandling sched_priority L_ctermid
L_cuserid L_tmpnam P_tmpdir WCONTINUED WEOF WEXITED WNOHANG WNOWAIT WSTOPPED WUNTRACED"""
_LONGEST = 60
NAMELESS = "schedconv_kernel"  # the first thing that a numbered text declares
_RESERVED = {*_KEYWORDS.split(), *_BUILT_IN.split(), *HELPERS}
# Maths functions, vector types, type names, and the spellings that CUDA and the C library keep for macros.
_RESERVED_FORMS = re.compile(
    r"(r?sqrt|exp2?|expm1|log|log1p|erf|sin|cos|tanh|atan2|pow|floor|ceil|rint|fabs|fmod)f?"
    r"|u?(char|short|int|longlong|float|double)[1-4]|\w+_t|(cuda|CU|NV|va_)\w*|[A-Z][A-Z0-9]*_[A-Z0-9_]+"
    r"|atomic(Add|Max|Min)|select_\d+_of_\w+|E[A-Z0-9]{2,}|SNAN\w*|M_[A-Z12]\w+"
)


def plain_word(name: str) -> str:
    """The name cut down to letters, digits and single underscores, from a letter on."""
    letters = unicodedata.normalize("NFKD", name.replace("ß", "ss")).encode("ascii", "ignore").decode()
    word = re.sub(r"[^A-Za-z0-9]+", "_", letters).strip("_")[:_LONGEST].rstrip("_")
    return word if word[:1].isalpha() else f"v{word}"


def identifier(name: str) -> str:
    word = plain_word(name)
    return f"my_{word}_" if word in _RESERVED or _RESERVED_FORMS.fullmatch(word) else word


def comment(text: str) -> str:
    """A C comment of printable ASCII on one line, with no last backslash to swallow the next."""
    line = "".join(c if " " <= c <= "~" else c.encode("unicode_escape").decode() for c in text)
    return "// " + line.replace("??", "? ?").rstrip("\\ ")


class Names:
    """Gives each thing an identifier that shadows no other."""

    def __init__(self, reserved: str = "") -> None:
        """A dialect keeps the identifiers of the pattern `reserved` for itself."""
        self._reserved = re.compile(reserved)
        self._given: dict[Hashable, str] = {}
        self._taken: set[str] = set()
        self._counts: dict[str, int] = {}  # the last number of each stem, since an FFT has thousands of one
        self.numbered = False  # whether a number takes the place of each wish, but for the printer's own words

    def __getitem__(self, thing: Hashable) -> str:
        return self._given[thing]

    def __contains__(self, thing: Hashable) -> bool:
        return thing in self._given

    def declare(self, thing: Hashable, wish: str) -> str:
        if self.numbered and not isinstance(thing, str):
            wish = f"v{len(self._taken)}" if self._taken else NAMELESS
        stem = name = f"my_{word}_" if self._reserved.fullmatch(word := identifier(wish)) else word
        count = self._counts.get(stem, 1)
        while name in self._taken:
            count += 1
            name = identifier(f"{stem[: _LONGEST - 10]}_{count}")  # or the number would be cut off
        self._taken.add(name)
        self._counts[stem] = count
        self._given[thing] = name
        return name

    def share(self, thing: Hashable, other: Hashable) -> bool:
        """Gives it the other's identifier, if that has one here."""
        if other in self._given:
            self._given[thing] = self._given[other]
        return other in self._given

    @contextmanager
    def scope(self) -> Iterator[None]:
        before = dict(self._given), set(self._taken), dict(self._counts)
        yield
        self._given, self._taken, self._counts = before
