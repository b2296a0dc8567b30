from .engine.block_stage import VolumeStage as VolumeStage
from .engine.config import Config as Config
from .engine.parameters import DummyTask as DummyTask
from .engine.run import run as run
from .errors import BlocksegError as BlocksegError
from .errors import BlocksegWarning as BlocksegWarning
from .version import __version__ as __version__
