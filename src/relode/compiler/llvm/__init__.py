"""A graph's value and derivatives as machine code, written with llvmlite."""
