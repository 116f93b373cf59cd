"""What users write with: ops, maths, parameters, and tracing."""
