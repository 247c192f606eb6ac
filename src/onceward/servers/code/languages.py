"""The languages that are indexed. `queries/` says what a definition and a use are in each."""

import zlib
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path

import tree_sitter

_QUERIES = Path(__file__).with_name("queries")


@dataclass(frozen=True, slots=True)
class Language:
    name: str  # As `--language-server` spells it.
    family: str  # Files of one family can use each other's symbols.
    protocol_id: str  # As the Language Server Protocol spells it.
    queries: str
    entry: str = "language"  # The function of the grammar's package that gives the grammar.


@dataclass(frozen=True, slots=True)
class Grammar:
    language: tree_sitter.Language
    definitions: tree_sitter.Query
    uses: tree_sitter.Query


_SUFFIXES = {
    "py pyi pyw": Language("python", "python", "python", "python"),
    "js mjs cjs jsx": Language("javascript", "js", "javascript", "ecmascript javascript jsx"),
    "ts mts cts": Language(
        "typescript", "js", "typescript", "ecmascript typescript", "language_typescript"
    ),
    "tsx": Language(
        "typescript", "js", "typescriptreact", "ecmascript typescript jsx", "language_tsx"
    ),
    "go": Language("go", "go", "go", "go"),
    "rs": Language("rust", "rust", "rust", "rust"),
    "java": Language("java", "java", "java", "java"),
    "c": Language("c", "c", "c", "c"),
    # A `.h` file may hold either language, and the grammar of C++ reads both.
    "h cc cpp cxx c++ hh hpp hxx": Language("cpp", "c", "cpp", "c cpp"),
}
_BY_SUFFIX = {suffix: each for suffixes, each in _SUFFIXES.items() for suffix in suffixes.split()}
FAMILIES = {language.name: language.family for language in _SUFFIXES.values()}


def language_of(path: str) -> Language | None:
    _, dot, suffix = path.rpartition(".")
    return _BY_SUFFIX.get(suffix.lower()) if dot else None


def family_of(path: str) -> str | None:
    language = language_of(path)
    return language.family if language else None


@cache
def grammar(language: Language) -> Grammar:
    package = import_module(f"tree_sitter_{language.name}")
    loaded = tree_sitter.Language(getattr(package, language.entry)())
    texts = [(_QUERIES / f"{name}.scm").read_text() for name in language.queries.split()]
    definitions, uses = zip(*(text.split("; Uses\n") for text in texts), strict=True)
    return Grammar(
        loaded,
        tree_sitter.Query(loaded, "".join(definitions)),
        tree_sitter.Query(loaded, "".join(uses)),
    )


def fingerprint() -> int:
    """Changes with the queries, so that an index made with other ones is not used."""
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(_QUERIES.glob("*.scm"))))
