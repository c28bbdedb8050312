"""What lampwork asks of the operating system and of the Python process."""

import os

# The process that imported lampwork. Any other that sees this is a forked child.
FIRST_PROCESS = os.getpid()
