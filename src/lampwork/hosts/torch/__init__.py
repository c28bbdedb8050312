"""All that lampwork knows about torch's objects, operators and modes.

`loaded`, `constants` and `values` work without torch. The other modules import it.
"""

from lampwork.hosts.torch.loaded import TorchLibrary
from lampwork.ops import host_library

host_library.library = TorchLibrary()
