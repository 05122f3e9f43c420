"""How long a new process takes to give its first fast answer."""
