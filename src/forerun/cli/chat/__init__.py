"""The chat of `forerun run`, and the line editor that it shares with the agent."""
