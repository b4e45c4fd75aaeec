"""Jobs that judge the verdicts from outside. They were written without sight of the code that gives those."""
