"""MindSpore: its imports and its quirks stay inside this folder."""
