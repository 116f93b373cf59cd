"""Everything between the compiler and a framework, written once. It imports no framework."""
