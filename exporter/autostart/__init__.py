"""Starting the agent in a program that never mentions it, and standing in for it before and after."""
