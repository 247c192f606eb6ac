"""A small project, and the official client on a code server for it, usable without `await`."""

import contextlib
import functools

import official
from anyio.from_thread import start_blocking_portal
from rig import ONCEWARD

SHOP = {
    "shop/__init__.py": "from shop.cart import Cart\n",
    "shop/cart.py": '''\
RATE = 2


class Cart:
    """Has a total."""

    def __init__(self):
        self.items = []

    @staticmethod
    def empty():
        return Cart()

    def total(self):
        subtotal = sum(self.items)  # The total before tax.
        return subtotal * RATE
''',
    "shop/bill.py": "class Bill:\n    def total(self):\n        return 0\n",
    "main.py": """\
from shop import Cart
from shop.bill import Bill


def checkout(cart: Cart, bill: Bill):
    print("total", cart.total())
    return bill.total()


method = Cart.total
""",
}


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def places(answer):
    return [f"{each['path']}:{each['line']}" for each in answer["results"]]


class Coder:
    def __init__(self, portal, client, root):
        self.portal, self.client, self.root = portal, client, root

    def start(self, tool, arguments, **options):
        call = functools.partial(self.client.call_tool, tool, arguments, **options)
        return self.portal.start_task_soon(call)

    def result(self, tool, **arguments):
        return self.start(tool, arguments).result()

    def ask(self, tool, **arguments):
        result = self.result(tool, **arguments)
        assert not result.is_error, result.content[0].text
        return result.structured_content

    def refusal(self, tool, **arguments):
        result = self.result(tool, **arguments)
        assert result.is_error, result.content[0].text
        return result.content[0].text


@contextlib.contextmanager
def coder(rig, root, *flags, command=None, **options):
    command = command or ["server", "code", "--root", str(root), *flags]
    client = official.client(rig, [*ONCEWARD, *command], read_timeout_seconds=60, **options)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(client) as entered:
        yield Coder(portal, entered, root)
