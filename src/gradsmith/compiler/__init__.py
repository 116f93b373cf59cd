"""The compiler: graphs, their primitives, differentiation, simplification, and the plan of what to save."""

# Loading the table tells `graph` which primitives give conditions.
from gradsmith.compiler import primitives as primitives
