from .errors import BlocksegError as BlocksegError
from .version import __version__ as __version__
