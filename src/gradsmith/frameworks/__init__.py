"""One folder per framework, beside what they share. Nothing outside a folder imports its framework."""
