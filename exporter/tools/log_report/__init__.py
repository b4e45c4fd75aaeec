"""MFU from the logs of a finished run."""
