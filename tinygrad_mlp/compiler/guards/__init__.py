"""What a trace depends on besides its inputs, and how a later call sees that it still holds.

`reach` walks from the function to everything that it can read, and notes `facts`. `watch` runs the function
with `wires` on what the walk could not vouch for. What cannot be watched is not compiled.
"""
