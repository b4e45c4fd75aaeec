"""The wrappers and hooks that see the program's calls, and tell the recorder."""
