"""Tells people what needs them: by a webhook, in Slack, or through a command."""
