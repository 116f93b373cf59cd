"""Graphs: their primitives, differentiation, simplification, and the plan of what to save."""
