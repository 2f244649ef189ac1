"""`DistributedValues`."""

import abc

from replicax.core.values import Mirrored, PerReplica


class DistributedValues(abc.ABC):
    """What `PerReplica` and `Mirrored` have in common, for `isinstance` and annotations.

    >>> isinstance(rx.PerReplica([1, 2]), rx.DistributedValues)
    True
    """

    @abc.abstractmethod
    def __init__(self) -> None: ...


DistributedValues.register(PerReplica)
DistributedValues.register(Mirrored)
