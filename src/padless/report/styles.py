"""A run's colour shows one varied setting, and its dashes the others."""

from collections import Counter
from dataclasses import dataclass

from matplotlib.colors import LinearSegmentedColormap, to_hex

from padless.report.varied import Setting, compares_speed, families

COLOURS = ["#2a6fdb", "#e8710a", "#12a078", "#c43d8b", "#7a56d1", "#b08d00", "#22a3c4", "#d43a35", "#5b6675"]
# For numbers: from cold to hot, with nothing too pale for a white page.
RAMP = LinearSegmentedColormap.from_list("ramp", ["#35b3d9", "#2a55d0", "#8a2bb8", "#dc2f55", "#f29a0c"])
DASHES = ["none", "7 4", "2 3", "10 3 2 3"]


@dataclass(frozen=True)
class RunStyle:
    colour: str
    dashes: str
    bold: bool


def run_styles(count: int, settings: list[Setting], best: list[int]) -> list[RunStyle]:
    coloured = Setting("run", [f"run {number}" for number in range(count)])
    if settings and settings[0].key != "recipe":  # different recipes' runs are no grid
        coloured = max(settings, key=_claim_to_colour)
    places, family = coloured.places, families(settings, coloured)
    if coloured.is_numeric:
        colours = [to_hex(RAMP(place / max(places))) for place in places]
    else:
        colours = [COLOURS[place % len(COLOURS)] for place in places]

    if len(set(zip(colours, family))) == count > len(set(colours)) and max(family) < len(DASHES):
        dashes = family
    elif compares_speed(settings):  # their learning curves are equal, and dashes let the lower ones show
        dashes = list(range(count))
    else:
        dashes = [colours[:number].count(colour) for number, colour in enumerate(colours)]
    return [RunStyle(colours[n], DASHES[dashes[n] % len(DASHES)], n in best) for n in range(count)]


def _claim_to_colour(setting: Setting) -> tuple[bool, bool, bool, int]:
    dashes_suffice = max(Counter(setting.places).values()) <= len(DASHES)
    return not setting.is_seed, dashes_suffice, setting.is_numeric, max(setting.places)
