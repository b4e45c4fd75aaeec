"""Counting FLOPs from the operations of one live forward."""
