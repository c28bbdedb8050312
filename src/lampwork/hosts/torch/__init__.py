"""All that lampwork knows about torch's objects, operators and modes."""
