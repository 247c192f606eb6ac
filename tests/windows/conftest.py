import sys

# Elsewhere these are no skips: they are about another system.
collect_ignore_glob = [] if sys.platform == "win32" else ["test_*.py"]
