"""The runs of plans and of agents."""
