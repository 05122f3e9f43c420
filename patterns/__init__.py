"""What layers look like in an ATen graph. Patterns match, and change nothing."""
