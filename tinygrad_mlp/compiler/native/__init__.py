"""The native back end: LLVM IR written from Python, for the program's shapes and the host's vectors."""
