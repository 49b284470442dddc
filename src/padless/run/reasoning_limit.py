"""Stops a run whose default limit on new tokens is too low for a reasoning model."""

from padless.data import Chat
from padless.errors import UnfitDefault
from padless.parallel.ranks import Ranks
from padless.rewards.wrapper import Wrapper
from padless.rollout import Rollout


def require_room_to_reason(rollout: Rollout, chat: Chat, limit: int, ranks: Ranks) -> None:
    """Collective. A reply that is cut off in its reasoning has no answer, so rewards would measure length."""
    wrapper, episodes = Wrapper(chat), rollout.episodes
    cut_off = [each.completion for each in episodes if each.completion and each.end == "cut_off"]
    own = sum(bool(each.text.strip()) and not wrapper.reply(each).strip() for each in cut_off)
    if (share := sum(ranks.gather(own)) / len(episodes)) > 0.5:
        raise UnfitDefault(
            f"{share:.0%} of the replies were still reasoning when they reached the default limit of "
            f"{limit:,} tokens, so they have no answer to reward. Start again with a higher data.max_length "
            f"and rollout.max_new_tokens, or keep this limit with rollout.max_new_tokens={limit}."
        )
