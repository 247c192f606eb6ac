"""A seeded simulation of the real gateway: only the clock, the disk and the server are made up.

PYTHONPATH=tests python -m simulation FIRST_SEED [COUNT]
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))  # For `python -m`, without pytest.
