"""Real gateways, servers and sockets under kills, freezes, cuts and a failing ledger. Linux only.

PYTHONPATH=tests python -m chaos --kills 1000 --writes 100000 [--replicas | --failover] [--seed S]
PYTHONPATH=tests python -m chaos --rolling 10 --writes 10000

A seed fixes the writes and the order of the faults, but not their timing.
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))  # For `python -m`, without pytest.
