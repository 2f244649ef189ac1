"""TensorFlow 1's strategy API and both Extended classes, as views of the one `Strategy`."""

from replicax.compat.v1 import StrategyExtendedV1, StrategyV1
from replicax.strategies.extended import StrategyExtended as StrategyExtendedV2

__all__ = ["StrategyExtendedV1", "StrategyExtendedV2", "StrategyV1"]
