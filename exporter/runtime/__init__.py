"""The process that the agent lives in: its rank, its errors and its end."""
