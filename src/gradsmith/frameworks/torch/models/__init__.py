"""What changes a whole torch model, for good."""
