"""A GPT-2 executor with NumPy kernels, whose memory comes from vmmem.

With no arguments, it serves many conversations at once on a small seeded model, and compares caches
that grow in place with the two usual kinds. The options for single requests make it compare the
allocators instead. --model, which needs the gpt2 extra, runs either on real weights.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from gpt2_executor import workloads
from gpt2_executor.checkpoints import find_pretrained, write_seeded
from gpt2_executor.compare_allocators import ALLOCATORS, compare_allocators
from gpt2_executor.compare_caches import CACHES, MIB, compare_caches
from gpt2_executor.model import Config

import vmmem

CONVERSATION_DEFAULTS = {
    "cache": "all",
    "conversations": 32,
    "lengths": (20, 300),
    "limit": 72 * MIB,
}
REQUEST_DEFAULTS = {"allocator": "all", "prompt": None, "tokens": 8, "requests": 16}

# The seeded model for conversations has GPT-2's depth and context, and a third of its width.
CONVERSATION_MODEL = Config(n_positions=1024, n_embd=256, n_head=4, n_layer=12)


def size(text: str) -> int:
    limit = vmmem.PooledAllocator("cpu", limit=text).limit
    if not isinstance(limit, int):
        raise ValueError(text)
    return limit


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--model", metavar="NAME_OR_FOLDER", help="such as distilbert/distilgpt2")
    add = parser.add_argument_group("many conversations at once").add_argument
    add("--cache", choices=(*CACHES, "all"), help="(all)")
    add("--conversations", type=int, metavar="N", help="(32)")
    add("--lengths", type=int, nargs=2, metavar=("MIN", "MAX"), help="in tokens (20 300)")
    add("--limit", type=size, metavar="SIZE", help="for all the caches together (72MiB)")
    add = parser.add_argument_group("single requests").add_argument
    add("--allocator", choices=(*ALLOCATORS, "all"), help="(all)")
    add("--prompt", metavar="TEXT", help="for --model to continue")
    add("--tokens", type=int, metavar="N", help="new tokens (8)")
    add("--requests", type=int, metavar="N", help="for the seeded model (16)")

    given = vars(parser.parse_args())
    args = argparse.Namespace(**{"model": None} | CONVERSATION_DEFAULTS | REQUEST_DEFAULTS | given)
    for_requests = sorted(given.keys() & REQUEST_DEFAULTS)
    for_conversations = sorted(given.keys() & CONVERSATION_DEFAULTS)
    if for_requests and for_conversations:
        parser.error(f"--{for_requests[0]} and --{for_conversations[0]} do not go together")
    if min(args.tokens, args.requests, args.conversations) < 1:
        parser.error("--tokens, --requests and --conversations must be at least 1")
    if not 2 <= args.lengths[0] <= args.lengths[1]:
        parser.error("--lengths needs 2 <= MIN <= MAX")
    if for_requests and bool(args.model) != bool(args.prompt):
        parser.error("for single requests, --model and a non-empty --prompt go together")
    args.single_requests, args.usage_error = bool(for_requests), parser.error
    return args


def as_numbers(tokens: list[int]) -> str:
    return " ".join(map(str, tokens))


def run_conversations(args: argparse.Namespace, scratch: Path) -> None:
    if args.model:
        checkpoint, (encode, decode) = find_pretrained(args.model)
        text = encode(" ".join(workloads.STORY.split()) + " ")
    else:
        checkpoint, decode = write_seeded(CONVERSATION_MODEL, scratch), as_numbers
        text = list(range(checkpoint.config.vocab_size))
    if args.lengths[1] > (most := checkpoint.config.n_positions):
        args.usage_error(f"--lengths goes up to {args.lengths[1]} tokens; {most} fit")
    requests = workloads.conversations(text, args.conversations, *args.lengths)
    kinds = CACHES if args.cache == "all" else (args.cache,)
    compare_caches(kinds, checkpoint, requests, args.limit, decode)


def run_single_requests(args: argparse.Namespace, scratch: Path) -> None:
    if args.model:
        checkpoint, (encode, decode) = find_pretrained(args.model)
        requests = [workloads.Request(encode(args.prompt), args.tokens)]
    else:
        checkpoint, decode = write_seeded(Config(), scratch), as_numbers
        requests = workloads.random_prompts(checkpoint.config, args.requests, args.tokens)
    length = max(len(request.prompt) for request in requests) + args.tokens
    if length > (most := checkpoint.config.n_positions):
        args.usage_error(f"prompt and --tokens make {length} tokens; {most} fit")
    kinds = ALLOCATORS if args.allocator == "all" else (args.allocator,)
    compare_allocators(kinds, checkpoint, requests, decode)


def main() -> None:
    args = parse_arguments()
    run = run_single_requests if args.single_requests else run_conversations
    try:
        with tempfile.TemporaryDirectory() as scratch:
            run(args, Path(scratch))
    except ImportError as error:
        sys.exit(f"error: --model needs {error.name}; run: pip install '.[gpt2]'")
    except MemoryError as error:
        sys.exit(f"error: {error}")
    except Exception as error:  # the hub and the tokenizer each have their own
        if not args.model:
            raise
        sys.exit(f"error: cannot run the model {args.model!r}: {type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
