"""Writing LLVM IR with explicit vectors."""
