"""What the runtime adds for scans."""
