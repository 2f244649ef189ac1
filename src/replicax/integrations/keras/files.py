"""Has the chief alone write Keras's files: saved and exported models, backups and logs."""

import io
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import keras

from replicax.core.hosts import Hosts
from replicax.integrations.keras import keras_compat, ownership
from replicax.integrations.keras.gathering import on_chief, running


class _Restores(threading.local):
    hosts: Hosts | None = None  # Set while all of them read a backup.


_restoring = _Restores()
# The TensorBoard callbacks of a host that is not the chief.
_silent: weakref.WeakSet[keras.callbacks.TensorBoard] = weakref.WeakSet()


def _hosts_of(model: keras.Layer | None) -> Hosts:
    strategy = ownership.strategy_of(model)
    return strategy._replicas.hosts if strategy else Hosts()


def _hosts_of_callback(callback: keras.callbacks.Callback) -> Hosts:
    # Reading `model` also hands the arrays back to their variables, which a gather needs.
    return _hosts_of(callback.model)


def save(
    original: Callable[..., None], model: keras.Model, filepath: Any, *args: Any, **kwargs: Any
) -> None:
    hosts = Hosts() if isinstance(filepath, io.IOBase) else _hosts_of(model)
    if hosts.count > 1 and isinstance(model, keras.Model):
        keras_compat.sync_variables(model)
    task = f"save a Keras model as a {os.path.splitext(str(filepath))[1] or 'folder'}"
    on_chief(hosts, task, lambda: original(model, filepath, *args, **kwargs))


def export(original: Callable[..., None], model: keras.Model, *args: Any, **kwargs: Any) -> None:
    hosts = _hosts_of(model)
    if hosts.count > 1:
        keras_compat.sync_variables(model)
    on_chief(hosts, "export a Keras model", lambda: original(model, *args, **kwargs))


def save_checkpoint(
    original: Callable[..., None],
    callback: keras.callbacks.ModelCheckpoint,
    epoch: int,
    batch: int | None,
    logs: Any,
) -> None:
    hosts = _hosts_of_callback(callback)
    on_chief(hosts, "run ModelCheckpoint", lambda: original(callback, epoch, batch, logs))
    if hosts.index != 0:
        keras_compat.note_checkpoint(callback, epoch, batch, logs)


def change_backup(
    original: Callable[..., None], callback: keras.callbacks.BackupAndRestore, *args: Any, **kw: Any
) -> None:
    hosts = _hosts_of_callback(callback)
    on_chief(hosts, "run BackupAndRestore", lambda: original(callback, *args, **kw))


def restore_backup(
    original: Callable[..., None], callback: keras.callbacks.BackupAndRestore, *args: Any, **kw: Any
) -> None:
    hosts = _hosts_of_callback(callback)
    hosts.announce("look for the backup of BackupAndRestore")
    found = hosts.share("Keras backups", keras_compat.has_backup(callback))
    if any(found) and not all(found):
        raise ValueError(
            f"Host {found.index(True)} finds a backup in {callback.backup_dir!r}, but host "
            f"{found.index(False)} does not. Give BackupAndRestore one folder that all hosts see."
        )
    _restoring.hosts = hosts
    try:
        original(callback, *args, **kw)
    finally:
        _restoring.hosts = None
    hosts.share("Keras backups", None)  # Until all have read it, the chief must leave it alone.


def change_file(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """With `double_checkpoint`, a restore may put the previous backup in place of a damaged one."""
    hosts = _restoring.hosts
    if hosts is None or hosts.count == 1:
        return original(*args, **kwargs)
    hosts.share("Keras backups", None)
    return on_chief(hosts, "repair a backup", lambda: original(*args, **kwargs))


def write_log(
    original: Callable[..., None], callback: keras.callbacks.Callback, *args: Any, **kwargs: Any
) -> None:
    hosts = _hosts_of_callback(callback)
    task = f"run {original.__qualname__}"
    on_chief(hosts, task, lambda: original(callback, *args, **kwargs))


def start_tensorboard(
    original: Callable[..., None], callback: keras.callbacks.TensorBoard, model: keras.Model
) -> None:
    if _hosts_of(model).index == 0:
        _silent.discard(callback)
        return original(callback, model)
    _silent.add(callback)
    # With these two, `set_model` writes files already.
    found = callback.write_graph, callback.embeddings_freq
    callback.write_graph, callback.embeddings_freq = False, 0
    try:
        original(callback, model)
    finally:
        callback.write_graph, callback.embeddings_freq = found


def write_events(
    original: Callable[..., None], callback: keras.callbacks.TensorBoard, *args: Any, **kwargs: Any
) -> None:
    """These events read no weight, so the other hosts need not wait for the chief."""
    if callback not in _silent:
        with running(is_alone=True):
            original(callback, *args, **kwargs)
