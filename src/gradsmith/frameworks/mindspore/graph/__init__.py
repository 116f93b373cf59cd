"""Ops in MindSpore's compiled graphs: GRAPH_MODE and `ms.jit`."""
