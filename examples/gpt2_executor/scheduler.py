"""Serves many conversations at once, with as many caches as a limit has room for."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from .caches import Cache
from .model import GPT2, Piece
from .workloads import Request


@dataclass
class Conversation:
    request: Request
    reply: list[int] = field(default_factory=list)
    cache: Cache | None = None
    cached: int = 0  # how many of its tokens have their keys and values in the cache

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.reply)

    def missing_pieces(self) -> Iterator[Piece]:
        """The tokens that the cache lacks: the last one, or all of them after an eviction.

        They are cut as they were the first time, with the prompt whole and the reply token by
        token. One large piece would be quicker, but would round differently and could change the
        text.
        """
        assert self.cache
        prompt = self.request.prompt
        if not self.cached:
            yield Piece(prompt, 0, self.cache.layers)
        for position in range(max(self.cached, len(prompt)), self.length):
            yield Piece([self.reply[position - len(prompt)]], position, self.cache.layers)


class Scheduler:
    """Each step adds a token to every running conversation. The oldest has first call on memory.

    Make `evict_for` the `on_out_of_memory` of whatever limits the caches.
    """

    def __init__(self, model: GPT2, new_cache: Callable[[], Cache]) -> None:
        self.model, self.new_cache = model, new_cache
        self.waiting = deque[Conversation]()
        self.running: list[Conversation] = []  # the oldest comes first
        self.growing: Conversation | None = None
        self.is_full = False
        self.evictions = 0

    def evict_for(self, nbytes: int) -> bool:
        """Drop the youngest conversation's cache, unless that is the one that wants to grow."""
        if not self.running or self.running[-1] is self.growing:
            return False
        self.put_back_youngest()
        return True

    def put_back_youngest(self) -> None:
        youngest = self.running.pop()
        self.evictions += youngest.cached > 0
        youngest.cache, youngest.cached = None, 0
        self.waiting.appendleft(youngest)
        # Until a conversation ends, any that took this room would soon be evicted in turn.
        self.is_full = True

    def grow(self, conversation: Conversation) -> None:
        self.growing = conversation
        try:
            conversation.cache = conversation.cache or self.new_cache()
            conversation.cache.grow(conversation.length)
        except MemoryError:
            if len(self.running) == 1:
                raise
            self.put_back_youngest()

    def make_room(self) -> None:
        # Evictions shorten the list from its end, so this loop never reaches their victims.
        for conversation in self.running:
            self.grow(conversation)
        while self.waiting and not self.is_full:
            self.running.append(self.waiting.popleft())
            self.grow(self.running[-1])

    def add_tokens(self) -> None:
        pieces, last_pieces = list[Piece](), []
        for conversation in self.running:
            pieces += conversation.missing_pieces()
            last_pieces.append(len(pieces) - 1)
        states = self.model.forward(pieces)
        tokens = self.model.likeliest_tokens([states[index] for index in last_pieces])
        for conversation, token in zip(self.running, tokens, strict=True):
            conversation.cached = conversation.length
            conversation.reply.append(token)
            if len(conversation.reply) == conversation.request.reply_length:
                conversation.cache, self.is_full = None, False
        self.running = [conversation for conversation in self.running if conversation.cache]

    def serve(self, requests: list[Request]) -> tuple[list[list[int]], list[int]]:
        """Return the replies, and how many conversations ran in each step."""
        conversations, at_once = [Conversation(request) for request in requests], []
        self.waiting += conversations
        while self.waiting or self.running:
            self.make_room()
            at_once.append(len(self.running))
            self.add_tokens()
        return [conversation.reply for conversation in conversations], at_once
