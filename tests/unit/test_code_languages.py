"""What the code server's parser finds in each language."""

import pytest

pytest.importorskip("tree_sitter", reason="the extra `code` is missing")

from onceward.servers.code.languages import language_of
from onceward.servers.code.parsing import TooCostly, parse
from onceward.servers.code.symbols import CALL

ECMASCRIPT = """\
// pay
export class Till { cash = 0; #pin; constructor() { this.open = true }
  ring() { const local = "pay"; return `pay ${pay(local)}` } }
export const pay = (sum) => { let inner; return sum };
const LIMIT = 3, api = { send() { return new Till().pay } };
"""
ECMASCRIPT_SYMBOLS = """class Till, field Till.cash, field Till.#pin, method Till.constructor,
    field Till.open, method Till.ring, function pay, variable LIMIT, variable api,
    method api.send"""

# The source, what it defines, the lines that use `pay`, and those that call it.
SAMPLES = {
    "a.py": (
        """\
A, B = 1, 2  # pay
class Till:
    cash: int
    def ring(self):
        self.cash = self.open = local = "pay"
        def inner(): return f"pay {pay(local)}"
        other.thing = pay
async def pay(sum): ...
if A:
    C = D = 1
""",
        """variable A, variable B, class Till, field Till.cash, method Till.ring, field Till.open,
        function Till.ring.inner, function pay, variable C, variable D""",
        [6, 7, 8],
        [6],
    ),
    "a.js": (ECMASCRIPT, ECMASCRIPT_SYMBOLS, [3, 4, 5], [3]),
    "a.ts": (
        ECMASCRIPT + "interface I { n: number; m(): void }\nenum E { X, Y = 2 }\ntype T = I;",
        ECMASCRIPT_SYMBOLS
        + ", interface I, field I.n, method I.m, enum E, constant E.X, constant E.Y, type T",
        [3, 4, 5],
        [3],
    ),
    "a.tsx": ("function App() {\n return <p>pay\n{pay()}</p> }", "function App", [3], [3]),
    "a.go": (
        """\
package shop // pay
const A, B = 1, 2
type Till[T any] struct { cash, tips int }
type Payer interface { pay() }
func (t *Till[T]) Ring() { var local = "pay"; t.pay(local) }
func pay() {}
""",
        """constant A, constant B, struct Till, field Till.cash, field Till.tips, interface Payer,
        method Payer.pay, method Till.Ring, function pay""",
        [4, 5, 6],
        [5],
    ),
    "a.rs": (
        """\
/// pay
struct Till<T> { cash: T }
trait Ring { fn ring(&self); }
impl<T> Ring for &crate::Till<T> { fn ring(&self) { let local = "pay"; bank::pay(local); } }
mod bank { pub fn pay() {
    println!("pay {}", pay(1)); } }
enum Coin { Gold }
""",
        """struct Till, field Till.cash, interface Ring, method Ring.ring, method Till.ring,
        module bank, function bank.pay, enum Coin, constant Coin.Gold""",
        [4, 5, 6],
        [4, 6],
    ),
    "A.java": (
        """\
/** pay */
class Till { int cash, tips; Till() {}
  void ring() { String local = "pay"; this.pay(local); }
  static void pay(String sum) {}
  enum Coin { GOLD } }
""",
        """class Till, field Till.cash, field Till.tips, method Till.Till, method Till.ring,
        method Till.pay, enum Till.Coin, constant Till.Coin.GOLD""",
        [3, 4],
        [3],
    ),
    "a.c": (
        """\
#define TWICE(x) "pay" + \\
    pay(x)
struct till { int cash; void (*hook)(int); };
char **pay(int sum);
static int *count = 0; /* pay */
char **pay(int sum) { int local; return pay(local); }
typedef unsigned long money;
""",
        """macro TWICE, struct till, field till.cash, field till.hook, declaration pay,
        variable count, function pay, type money""",
        [2, 4, 6, 6],
        [2, 6],
    ),
    "a.cpp": (
        """\
namespace shop { // pay
template <class T> class Till { T cash; int &pay(); ~Till() {} };
template <class T> int &Till<T>::pay() {
    auto local = R"(pay)"; return bank::pay<int>(local); } }
""",
        """module shop, class shop.Till, field shop.Till.cash, declaration shop.Till.pay,
        method shop.Till.~Till, method shop.Till.pay""",
        [2, 3, 4],
        [4],
    ),
}


def parsed(path, text):
    return parse(path, text, language_of(path))


@pytest.mark.parametrize("path", SAMPLES)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"], ids=repr)
def test_definitions_and_uses_are_found_but_no_local_comment_or_string(path, line_end):
    text, symbols, uses, calls = SAMPLES[path]
    found = parsed(path, text.replace("\n", line_end))
    assert not found.has_errors
    assert [f"{each.kind} {each.qualified}" for each in found.symbols] == [
        each.strip() for each in symbols.split(",")
    ]
    lines, roles = found.uses["pay"][::3], found.uses["pay"][2::3]
    assert sorted(lines) == uses
    assert sorted(line for line, role in zip(lines, roles, strict=True) if role & CALL) == calls


@pytest.mark.parametrize("path", SAMPLES)
def test_a_file_cut_off_anywhere_gives_only_names_that_stand_where_it_says(path):
    text = SAMPLES[path][0]
    for end in range(len(text)):
        lines = text[:end].split("\n")
        for symbol in parsed(path, text[:end]).symbols:
            assert lines[symbol.line - 1][symbol.column - 1 :].startswith(symbol.name)


def test_letters_beyond_16_bits_are_not_split_between_reads():
    name = "\U00020000\U00020001a\U00020002"
    found = parsed("a.py", f"{name}=1\n" * 3000)
    assert list(found.uses) == [name] and not found.has_errors


def test_a_file_that_would_stall_the_queries_is_given_up():
    with pytest.raises(TooCostly):
        parsed("a.py", "(" * 200_000)


def test_a_file_whose_names_would_fill_the_memory_is_given_up():
    with pytest.raises(TooCostly):
        parsed("a.py", f"class {'A' * 100_000}:\n" + "    a = 1\n" * 200)
