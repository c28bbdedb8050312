"""What this process asks of the system that it runs on, where systems differ.

Generated code never depends on it. That asks its target's system, in `codegen/systems.py`.
"""

import sys

if sys.platform == "win32":
    from lampwork.system.process import windows as _system
else:
    from lampwork.system.process import posix as _system

at_fork = _system.at_fork
is_private = _system.is_private
map_privately = _system.map_privately
release_pages = _system.release_pages
quote_for_shell = _system.quote_for_shell
trim_heap = _system.trim_heap
has_arm_extension = _system.has_arm_extension
