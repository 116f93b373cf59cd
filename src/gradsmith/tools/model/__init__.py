"""A model of any framework, and its nested arguments, as the tools read them."""
