"""What the compiler, the loader and the families agree on. Standard library only."""
