"""The /metrics page, on one port for all the ranks of a host."""
