"""What passes ask about a program: addresses, aliases, costs, and what may be assumed."""
