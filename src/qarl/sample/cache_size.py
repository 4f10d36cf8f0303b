"""How the cache's memory is divided between pages of keys and values and, for a recurrent model, slots of states."""

from dataclasses import dataclass

from qarl.errors import QarlError
from qarl.model.config import ModelConfig
from qarl.quant.formats import Format
from qarl.records import pages_for

# One response needs its own and its prompt's.
_FEWEST_STATES = 2


@dataclass(frozen=True)
class CacheSize:
    num_pages: int
    num_states: int
    """The slots that the scheduler may use, which slot 0 is not. It is 0 for a model without recurrence."""
    page_bytes: int
    state_bytes: int

    @staticmethod
    def within(
        budget: float, config: ModelConfig, cache_format: Format, max_pages: int | None, max_states: int
    ) -> "CacheSize":
        """As many pages and states as `budget` bytes hold, up to their limits."""
        page_bytes, state_bytes = config.bytes_per_page(cache_format), config.bytes_per_state
        num_states = 0
        if config.is_recurrent:
            if max_pages is None:
                max_pages = max_states * (pages_for(config.max_positions) + 1)
            # States get their share of what is wanted, and at least half of the budget if they can use it: a response
            # needs its state from the start, and seldom all the pages that its limit allows.
            wanted_bytes = max_states * state_bytes
            share = max(0.5, wanted_bytes / (wanted_bytes + max_pages * page_bytes))
            allowed_states = int(share * budget / state_bytes) - 1
            num_states = max(_FEWEST_STATES, min(max_states, allowed_states))
            budget -= (1 + num_states) * state_bytes

        # A model whose layers are all recurrent has pages of no size.
        num_pages = max(0, int(budget / max(1, page_bytes)))
        if max_pages is not None:
            num_pages = min(num_pages, max_pages)
        return CacheSize(num_pages, num_states, page_bytes, state_bytes)

    @property
    def num_slots(self) -> int:
        """The slots to allocate, with slot 0."""
        return 1 + self.num_states if self.num_states else 0

    @property
    def nbytes(self) -> int:
        return self.num_pages * self.page_bytes + self.num_slots * self.state_bytes

    def require(self, pages: int) -> None:
        """Refuse a sequence that may grow to more pages than there are."""
        if pages <= self.num_pages:
            return
        needed = f"{pages * self.page_bytes / 2**30:.3g} GiB of cache"
        if self.num_states:
            needed += f", beside {self.num_slots * self.state_bytes / 2**30:.3g} GiB of recurrent states"
        raise QarlError(f"one response needs {needed}. Raise --kv-cache-gib or lower --max-new-tokens.")
