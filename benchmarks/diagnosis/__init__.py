"""How often `compare` finds a mistake, its place and its cause, and how often it cries wolf."""
