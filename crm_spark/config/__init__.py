"""The config: its keys and their defaults, and how it is read from YAML."""

from .loading import ConfigSource, load_config
from .schema import Config

__all__ = ["Config", "ConfigSource", "load_config"]
