"""What a model keeps for a prefix, how large that is, and when a cached prefix can be used."""

import msgspec

KV = "kv"
# A chat template ends a prompt with a few tokens that the next turn may not repeat, such as "<think>".
_TEMPLATE_TAIL_TOKENS = 8


class Part(msgspec.Struct, frozen=True):
    """One kind of state. Sizes count every rank of one data-parallel group.

    Attention KV, a sparse model's index and a draft model's KV are needed for every token, and have
    `token_bytes`. A sliding window or a recurrent state is needed only where a request resumes, and has
    `point_bytes`.
    """

    name: str
    token_bytes: int = 0
    point_bytes: int = 0
    window_tokens: int = 0  # of a sliding window, rounded up to blocks; 0 for any other part


class KvLayout(msgspec.Struct, frozen=True):
    """A model's state, as a list of parts.

    A resume point is a depth at which every part with `point_bytes` is cached. If there are such parts,
    a prefix can be used only up to its deepest resume point. Otherwise any whole block will do.
    """

    block_tokens: int
    parts: tuple[Part, ...]
    # The engine can take a resume point only at a multiple of this. 0 stands for one block.
    point_grid_tokens: int = 0
    # 1 under EAGLE and MTP, where the draft's KV for a block also depends on the token after it.
    lookahead_tokens: int = 0
    # With compression: the same parts, at the sizes that they have below the GPU.
    packed: tuple[Part, ...] = ()

    @classmethod
    def plain(cls, block_tokens: int, token_bytes: int) -> "KvLayout":
        """The layout of a model in which every layer attends to every token."""
        return cls(block_tokens, (Part(KV, token_bytes),))

    @property
    def stored(self) -> "KvLayout":
        """The layout in host memory and in the stores. Without compression it is this one."""
        return msgspec.structs.replace(self, parts=self.packed, packed=()) if self.packed else self

    def on(self, tier: str) -> "KvLayout":
        return self if tier == "gpu" else self.stored

    @property
    def token_bytes(self) -> int:
        """What each further token costs."""
        return sum(part.token_bytes for part in self.parts)

    @property
    def block_bytes(self) -> int:
        return self.token_bytes * self.block_tokens

    @property
    def point_bytes(self) -> int:
        """What each resume point costs; 0 if the model needs none."""
        return sum(part.point_bytes for part in self.parts)

    @property
    def point_blocks(self) -> int:
        """The room that a resume point takes in a store, which cuts it into pieces of one block's size."""
        stored = self.stored
        return -(-stored.point_bytes // stored.block_bytes) if self.point_bytes else 0

    def blocks_in(self, tokens: int) -> int:
        """How many whole blocks a prefix of this many tokens determines."""
        return max(tokens - self.lookahead_tokens, 0) // self.block_tokens

    def resumable_blocks(self, blocks: int) -> int:
        """The most blocks, up to `blocks`, after which the engine can take a resume point."""
        return blocks - blocks % max(self.point_grid_tokens // self.block_tokens, 1)

    def prompt_end_blocks(self, prompt_tokens: int) -> int:
        """The deepest resume point in a prompt that its next turn can be expected to repeat."""
        return self.resumable_blocks(self.blocks_in(prompt_tokens - _TEMPLATE_TAIL_TOKENS))
