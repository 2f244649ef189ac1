from .roster import Roster


class ParameterServerStrategy:
    def __init__(self, resolver, timeout=30, security=None):
        from .engine.security import resolve_access
        from .engine.session import Session

        roster = Roster.of(resolver.cluster_spec())
        self._session = Session(roster, resolve_access(roster, security, False, ["client"]), timeout)
