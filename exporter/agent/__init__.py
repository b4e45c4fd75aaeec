"""One running agent, its runs, and the handles that users hold."""
