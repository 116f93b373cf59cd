"""The searches for faults. Each takes a subject or its probes, and adds to the findings."""
