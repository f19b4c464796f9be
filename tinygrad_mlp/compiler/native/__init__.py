"""The native back end: LLVM IR written from Python, specialised to the program's shapes and the host's vectors."""
