"""Sends the images that environments and agents returned to the other ranks, which may train on them."""

from padless.batch import Episode
from padless.chat.held_images import HeldImage
from padless.images.store import ImageStore
from padless.parallel.ranks import Ranks


def exchange_images(episodes: list[Episode], store: ImageStore, ranks: Ranks) -> None:
    """Give this rank the images of the other ranks' episodes. All ranks must call it, with all episodes.

    An image travels as its encoded file, from one rank, and only if some rank lacks it.
    """
    held = {key: image for e in episodes if e.rank == ranks.rank for key, image in e.images.items()}
    senders = {key: episode.rank for episode in episodes for key in episode.images}
    missing = {key for key in senders if key not in held and not store.is_in_dataset(key)}
    wanted = set().union(*ranks.gather(missing))
    outgoing = {key: (store.read(key), store[key].size) for key in wanted if senders[key] == ranks.rank}
    for files in ranks.gather(outgoing):
        held |= {key: HeldImage(store, store.add(*file)) for key, file in files.items() if key in missing}
    for episode in episodes:
        episode.images = {key: held[key] for key in episode.images if key in held}
