"""A person's own code: what it holds, what it says, and how to run a changed copy of it."""
