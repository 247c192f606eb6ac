"""One line that puts an agent framework's tools behind the ledger. Import the one that you use:

from onceward.adapters.langchain import Protect
from onceward.adapters.openai_agents import protect
from onceward.adapters.pydantic_ai import Protect
"""
