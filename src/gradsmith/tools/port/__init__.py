"""Moves an op to another framework, and compares a model with its port."""
