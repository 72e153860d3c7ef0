"""The choices that tuning can make for one program, and where the winners are kept."""

import json
from typing import NamedTuple

from . import cache as disk


class Settings(NamedTuple):
    """The defaults leave everything to the cost model."""

    tile_width: float = 1  # these three multiply what the model would choose or assume
    tile_height: float = 1
    memory_weight: float = 1
    scalars_forward: bool | None = None  # whether scalars' gradients are taken in forward mode


def stored(symbol: str) -> Settings:
    path = disk.find(f"{symbol}.json")
    try:
        return Settings(**json.loads(path.read_text())) if path else Settings()
    except (OSError, ValueError, TypeError):  # pruned or damaged, and so just not tuned
        return Settings()


def store(symbol: str, settings: Settings) -> None:
    with disk.work_folder() as folder:
        (folder / f"{symbol}.json").write_text(json.dumps(settings._asdict()))
        disk.publish(folder / f"{symbol}.json")
