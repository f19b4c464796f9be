"""The NumPy back end: tasks as lines of Python."""
