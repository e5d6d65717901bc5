"""Opens the store that a config names, and its spool."""

from tierwise.gateway.config.loading import ConfigFile
from tierwise.gateway.store.base import Store
from tierwise.gateway.store.spool import Spool
from tierwise.gateway.store.sqlite import SqliteStore
from tierwise.policies.errors import ConfigError


def open_store(file: ConfigFile) -> Store:
    url = file.config.store.get_secret_value() if file.config.store is not None else ""
    if not url:
        return SqliteStore(file.data_folder / "store.sqlite")
    from tierwise.gateway.store.redis import RedisStore

    try:
        return RedisStore(url)
    except ValueError as error:
        raise ConfigError(f"{file.path}: store {error}.") from None


def open_spool(file: ConfigFile) -> Spool:
    return Spool(file.data_folder / f"{file.path.stem}.spool.sqlite")
