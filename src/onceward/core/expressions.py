"""CEL expressions, and templates that hold them between `{{` and `}}`."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Variables = Mapping[str, Any]

# The library's parser recurses, and a stack overflow there would end the process.
MAX_LENGTH = 4096
MAX_OPERATORS = 256

_STRING = (
    r"""(?<!\w)[bB]?[rR](?:'{3}.*?'{3}|"{3}.*?"{3}|'[^'\n]*'|"[^"\n]*")"""
    r"""|'{3}(?:\\.|[^\\])*?'{3}|"{3}(?:\\.|[^\\])*?"{3}"""
    r"""|'(?:\\.|[^\\'\n])*'|"(?:\\.|[^\\"\n])*\""""
)
_TOKEN = rf"(?s){_STRING}|//[^\n]*|\w+|\S"
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_STEP = rf"""\.({_NAME})|\[(0|[1-9][0-9]{{0,8}})\]|\[(?:'([\w ./-]+)'|"([\w ./-]+)")\]"""
_PATH = rf"(args|result|operation|inputs|steps|before|item)((?:{_STEP})*)"
_CONSTANTS = {"true": True, "false": False}
_KEYWORDS = {"true", "false", "null", "in"}

_WRONG_TYPE = "a value has the wrong type"
_NO_ITEM = "a list has no such item"


class ExpressionError(Exception):
    """An expression that does not compile, or cannot be evaluated. The text names the cause.

    It never holds a variable's value, because it goes into the ledger.
    """


class _Compiled:
    """Two that were compiled from the same source are equal, so settings can be compared."""

    source: Any

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.source!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Compiled) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))


class Expression(_Compiled):
    """A CEL expression. Compiling it may raise ExpressionError."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._expression = _Expression(source)
        self.names = self._expression.names  # The variables that it reads.
        self.expressions = [source]

    def evaluate(self, variables: Variables) -> Any:
        """Gives a JSON value. Raises ExpressionError."""
        return self._expression.evaluate(variables)


class Condition(Expression):
    """One that must give true or false."""

    def holds(self, variables: Variables) -> bool:
        """Raises ExpressionError if it cannot be evaluated, or gives anything but a boolean."""
        value = self._expression.evaluate(variables)
        if not isinstance(value, bool):
            raise self._expression.error("it gives neither true nor false")
        return value


class Template(_Compiled):
    """A JSON value whose strings may hold `{{ … }}`. Compiling it may raise ExpressionError."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.names: frozenset[str] = frozenset()  # The variables that it reads.
        self.expressions: list[str] = []
        try:
            self._render = self._compile(source)
        except RecursionError:
            raise ExpressionError("the template is nested too deeply") from None

    def render(self, variables: Variables) -> Any:
        """A string that is one expression keeps the value's JSON type. Raises ExpressionError."""
        return self._render(variables)

    def _compile(self, source: Any) -> Callable[[Variables], Any]:
        if isinstance(source, dict):
            fields = {key: self._compile(value) for key, value in source.items()}
            return lambda variables: {key: field(variables) for key, field in fields.items()}
        if isinstance(source, list | tuple):
            items = [self._compile(item) for item in source]
            return lambda variables: [item(variables) for item in items]
        if isinstance(source, str) and "{{" in source:
            return self._compile_text(source)
        if not is_json(source):
            raise ExpressionError("a template can hold only JSON values")
        return lambda variables: source

    def _compile_text(self, source: str) -> Callable[[Variables], Any]:
        parts = [part for part in _split(source) if part]
        self.names = self.names.union(*(p.names for p in parts if isinstance(p, _Expression)))
        self.expressions += [part.source for part in parts if isinstance(part, _Expression)]
        if len(parts) == 1 and isinstance(parts[0], _Expression):
            return parts[0].evaluate
        return lambda variables: "".join(
            [part if isinstance(part, str) else part.text(variables) for part in parts]
        )


class Computed(Condition, Template):
    """A Python function in the place of an expression or a template."""

    def __init__(self, name: str, function: Callable[[Variables], Any]) -> None:
        self.source, self._function = name, function
        self.names, self.expressions = frozenset(["args"]), []

    def __repr__(self) -> str:
        return f"Computed({self._function!r})"

    def evaluate(self, variables: Variables) -> Any:
        try:
            return self._function(variables)
        except Exception as fault:
            raise ExpressionError(f"`{self.source}` raised {type(fault).__name__}") from fault

    def holds(self, variables: Variables) -> bool:
        if not isinstance(value := self.evaluate(variables), bool):
            raise ExpressionError(f"`{self.source}` gave neither True nor False")
        return value

    def render(self, variables: Variables) -> Any:
        if not is_json(value := self.evaluate(variables)):
            raise ExpressionError(f"`{self.source}` gave a value that JSON cannot hold")
        return value


def fields_read(expression: str, variable: str) -> Iterator[str | None]:
    """The field that each use of a variable names, or None for a use that names none."""
    tokens = ["", *_tokens(expression)]
    for index, token in enumerate(tokens):
        if token == variable and tokens[index - 1] != ".":
            match tokens[index + 1 : index + 4]:
                case [".", name, *rest] if rest != ["("]:
                    yield name
                case ["[", quoted, "]"] if quoted[0] in "'\"":
                    yield quoted[1:-1]
                case _:
                    yield None


def paths_read(expression: str, variable: str) -> Iterator[tuple[str, ...]]:
    """The fields that follow each use of a variable, as far as they are named with dots."""
    tokens = _tokens(expression)
    for index, token in enumerate(tokens):
        if token != variable or (index > 1 and _is_field(tokens[index - 2 : index])):
            continue
        path, rest = [], tokens[index + 1 :]
        while len(rest) > 1 and rest[0] == "." and rest[1].isidentifier() and rest[2:3] != ["("]:
            path.append(rest[1])
            rest = rest[2:]
        yield tuple(path)


def _tokens(expression: str) -> list[str]:
    return [token for token in re.findall(_TOKEN, expression) if not token.startswith("//")]


def _is_field(before: list[str]) -> bool:
    """A dot may also lead a variable's name."""
    owner, dot = before
    return dot == "." and owner != "in" and (owner.isidentifier() or owner in ")]}")


def _only(value: Any, paths: list[tuple[str, ...]]) -> Any:
    """The parts of a value that these paths lead to. The library copies all that it is given."""
    if not isinstance(value, dict) or not all(paths):
        return value
    names = {path[0] for path in paths} & value.keys()
    return {it: _only(value[it], [path[1:] for path in paths if path[0] == it]) for it in names}


class _Expression:
    def __init__(self, source: str) -> None:
        self.source = source.strip()
        self._steps = _plain_path(self.source)
        self.names: frozenset[str]
        if self._steps:
            self.names = frozenset([str(self._steps[0])])
            return
        if self.source in _CONSTANTS:  # Nor does this need the library, which is slow to load.
            self.names = frozenset()
            return
        prepared = self._prepare()
        from onceward.core.cel_program import Program

        try:
            self._program = Program(prepared)
        except BaseException as error:
            _reraise_interrupt(error)
            found = re.search(
                r"ERROR: <input>:[-\d]+:[-\d]+: (.*?)( expecting \{.*)?\n", f"{error}\n"
            )
            raise self.error(f"not valid CEL: {found[1]}" if found else "not valid CEL") from None
        self.names = self._program.names
        self._paths = {name: list(paths_read(self.source, name)) or [()] for name in self.names}

    def evaluate(self, variables: Variables) -> Any:
        try:
            if self._steps:
                return _follow(self._steps, variables)
            if self.source in _CONSTANTS:
                return _CONSTANTS[self.source]
            used = {
                it: _only(variables[it], on) for it, on in self._paths.items() if it in variables
            }
            value = self._program.run({**variables, **used})
            if is_json(value):
                return value
        except BaseException as error:
            _reraise_interrupt(error)
            raise self.error(self._cause(error, variables)) from None
        raise self.error("it gives a value that JSON cannot hold")

    def text(self, variables: Variables) -> str:
        """Equal values give equal text, so that they name one lock."""
        value = self.evaluate(variables)
        if isinstance(value, str):
            return value
        try:
            return json.dumps(
                _whole_numbers(value), ensure_ascii=False, separators=(",", ":"), sort_keys=True
            )
        except (ValueError, RecursionError):
            raise self.error("the value is too large to write as text") from None

    def error(self, cause: str) -> ExpressionError:
        shown = " ".join(self.source[:200].split()).encode(errors="replace").decode()
        return ExpressionError(f"`{shown}`: {cause}")

    def _prepare(self) -> str:
        if not self.source:
            raise ExpressionError("the expression is empty")
        if len(self.source) > MAX_LENGTH:
            raise self.error(f"it is longer than {MAX_LENGTH} characters")
        tokens = re.findall(_TOKEN, self.source)
        if sum(token in "+-*/%.[({?!<>=" or token == "in" for token in tokens) > MAX_OPERATORS:
            raise self.error(f"it has more than {MAX_OPERATORS} operators")
        # CEL's `size` counts a string's characters, but the library's counts its bytes.
        return re.sub(
            rf"(?s)({_STRING}|//[^\n]*)|\bsize(?=\s*\()",
            lambda match: match[1] or "length",
            self.source,
        )

    def _cause(self, error: BaseException, variables: Variables) -> str:
        """Describes an error in our own words, because the library's messages quote values."""
        if missing := sorted(self.names - variables.keys()):
            return f"there is no variable `{missing[0]}`"
        if isinstance(error, KeyError):
            key = str(error.args[0])
            # A computed key could be a secret, so a key is named only if the expression spells it.
            written = re.findall(r"[\w-]+", self.source)
            return f"there is no field `{key}`" if key in written else "a field is missing"
        if isinstance(error, IndexError):
            return _NO_ITEM
        if isinstance(error, TypeError):
            return _WRONG_TYPE
        if isinstance(error, ArithmeticError):
            return "a number overflows or is divided by zero"
        if isinstance(error, RecursionError):
            return "a value is nested too deeply"
        return "a function is unknown, or cannot take its arguments"


def _reraise_interrupt(error: BaseException) -> None:
    """A panic in the library is no Exception, so its callers have to catch everything."""
    if isinstance(error, KeyboardInterrupt | SystemExit):
        raise error


def _split(text: str) -> Iterator[str | _Expression]:
    position = 0
    while (start := text.find("{{", position)) >= 0:
        end = _closing_braces(text, start + 2)
        yield text[position:start]
        yield _Expression(text[start + 2 : end])
        position = end + 2
    yield text[position:]


def _closing_braces(text: str, start: int) -> int:
    depth = 0
    for token in re.compile(_TOKEN).finditer(text, start):
        if token[0] == "{":
            depth += 1
        elif token[0] == "}":
            if depth == 0 and text.startswith("}}", token.start()):
                return token.start()
            depth = max(depth - 1, 0)
    raise ExpressionError("a `{{` has no `}}` to close it")


def _plain_path(source: str) -> tuple[str | int, ...]:
    """The steps of a path such as `args.items[0].id`, which needs no library. Else nothing."""
    path = re.fullmatch(_PATH, source)
    if not path:
        return ()
    steps: list[str | int] = [path[1]]
    for field, index, single_quoted, double_quoted in re.findall(_STEP, path[2]):
        if field in _KEYWORDS:
            return ()
        steps.append(int(index) if index else field or single_quoted or double_quoted)
    return tuple(steps)


def _follow(steps: tuple[str | int, ...], value: Any) -> Any:
    for step in steps:
        if isinstance(value, str):  # Python can index a string, and CEL cannot.
            raise TypeError
        value = value[step]
    return value


def is_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) for key in value) and all(map(is_json, value.values()))
    if isinstance(value, list):
        return all(map(is_json, value))
    if isinstance(value, float):
        return math.isfinite(value)
    return value is None or isinstance(value, str | int)


def _whole_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return dict(zip(value, map(_whole_numbers, value.values()), strict=True))
    if isinstance(value, list):
        return list(map(_whole_numbers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
