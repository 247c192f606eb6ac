"""Generated JSON, damaged bytes and mutated requests, for the tests of the parsers.

Those tests are seeded and quick. ONCEWARD_TESTS_FUZZ=N makes them N times as long, on new seeds.
"""

import os

SCALE = int(os.environ.get("ONCEWARD_TESTS_FUZZ", "1"))
