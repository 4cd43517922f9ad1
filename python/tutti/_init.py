"""tutti.init, which makes the process's one group of all the job's ranks."""

import threading
import warnings

from tutti import _core, _settings
from tutti._errors import InvalidArgument
from tutti._group import Group

_lock = threading.RLock()  # A signal handler may call init while its thread holds the lock.
_joining = False
_world: Group | None = None
_world_settings: dict[str, str] = {}


def init(strict: bool = False, **settings: object) -> Group:
    """Joins the job. Later calls return the same group, until it is closed.

    With no launcher and no settings the group has one rank, which `strict` makes an error.
    """
    global _joining, _world, _world_settings
    given = _settings.encode({**settings, "strict": True} if strict else settings)
    with _lock:
        if _joining:
            raise InvalidArgument("a signal handler called tutti.init during tutti.init")
        if _world is None or _world._comm.closed:
            try:
                _joining = True
                _world, _world_settings = Group(_core.init(given)), dict(given)
            finally:
                _joining = False
            return _world
        _core.check_settings(given)
        if strict and _world.size == 1 and "strict" not in _world_settings:
            # Only the library knows what counts as a launcher.
            _core.init([*_world_settings.items(), ("strict", "1")]).close(True, True)
        late = [key for key, text in given if key != "strict" and _world_settings.get(key) != text]
        if late:
            text = f"tutti.init has already made the group, so it ignores {', '.join(late)}"
            warnings.warn(text, RuntimeWarning, stacklevel=2)
        return _world


def create_ticket(**settings: object) -> str:
    """Opens a free port in rank 0's process, and returns every rank's `ticket` for one init."""
    return _core.create_ticket(_settings.encode(settings))
