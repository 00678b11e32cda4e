"""`bitbudget store`: list or prune the cache. It is safe while runs use it."""

import argparse
from pathlib import Path

from pipeline.stages.store import Store
from pipeline.support.console import megabytes
from pipeline.support.errors import UserError
from pipeline.support.sizes import parse_size

_DAY_SECONDS = 86_400


def run(args: argparse.Namespace) -> None:
    if not (args.store / "digests").is_dir():
        raise UserError(f"{args.store} is not a store. Give the `store` of a run with --store.")
    if not args.days >= 0:
        raise UserError(f"--days {args.days} must be 0 or more.")
    store, pruning = Store(args.store), args.action == "prune"
    keep = parse_size(args.keep)
    entries = store.prune(args.days * _DAY_SECONDS, keep) if pruning else store.entries()
    for entry in entries:
        state = (
            "in use" if entry.in_use else f"unused for {entry.idle_seconds / _DAY_SECONDS:.1f} days"
        )
        print(
            f"{megabytes(entry.size_bytes):>12}  {entry.path.relative_to(args.store)!s:42}{state}"
        )
    total = megabytes(sum(entry.size_bytes for entry in entries))
    print(f"{'Deleted' if pruning else 'In all'}: {total} in {len(entries)} results")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("bitbudget store", description=__doc__)
    parser.add_argument("action", choices=["list", "prune"])
    parser.add_argument("--store", type=Path, default=Path(".bitbudget"))
    parser.add_argument("--days", type=float, default=0, help="spare what was used more recently")
    parser.add_argument(
        "--keep", default="0", help="stop once the rest is within this, such as 20GB"
    )
    run(parser.parse_args(arguments))
