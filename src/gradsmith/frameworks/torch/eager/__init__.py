"""The eager path: routes for plain tensors, and the autograd Function that follows them."""
