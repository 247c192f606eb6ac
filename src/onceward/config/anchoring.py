"""The files that `[auth]` and `[tls]` name are found from the configuration's own folder."""

from pathlib import Path

from msgspec import structs

from onceward.config.locations import expand_home
from onceward.config.settings import Settings


def anchored(settings: Settings, config_file: Path | None) -> Settings:
    folder = (config_file.parent if config_file else Path()).absolute()

    def anchor(path: Path | None) -> Path | None:
        return path and folder / expand_home(str(path))

    auth, tls = settings.auth, settings.tls
    return structs.replace(
        settings,
        auth=auth and structs.replace(auth, tokens=anchor(auth.tokens)),
        tls=tls and structs.replace(tls, certificate=anchor(tls.certificate), key=anchor(tls.key)),
    )
