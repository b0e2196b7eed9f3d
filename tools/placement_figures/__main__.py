import argparse
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

import tools.placement_figures
from tools.placement_figures.ours import Ours
from tools.placement_figures.peer import Peer, fitted_peer

PEER_FLAGS = {"decoding": ["-lm mmap", "-lm none --no-host 1"], "prefill": ["-lm none"]}
PEER_RESERVE = {"decoding": 0.7, "prefill": 2.8}
"""GiB that llama.cpp is first assumed to need beside its weights. Its measured peak corrects this."""


def setting(text: str) -> tuple[str, str]:
    name, value = text.split("=", 1)
    return name, value


def spread(values: Sequence[float], digits: int) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def compare(ours: Ours, peers: Sequence[Peer], test: str, rounds: int) -> None:
    _, *timed = ([ours.speed(test), *map(Peer.speed, peers)] for _ in range(1 + rounds))  # the first warms up
    own, *others = zip(*timed, strict=True)
    print(f"{test}, Forerun: {spread(own, 1)} t/s")
    for peer, speeds in zip(peers, others, strict=True):
        print(f"{test}, {peer.name}: {spread(speeds, 1)} t/s")
    if others:
        print(
            f"{test}, ratio: {spread([a / b for a, b in zip(own, max(others, key=median), strict=True)], 2)}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=tools.placement_figures.__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("gib", type=float)
    parser.add_argument("--tests", nargs="+", choices=PEER_RESERVE, default=[*PEER_RESERVE])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=64, help="to decode")
    parser.add_argument("--useless", action="store_true", help="also time a drafter that is always wrong")
    parser.add_argument(
        "--set", nargs="+", type=setting, default=[], metavar="NAME=VALUE", help="Forerun's settings"
    )
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--peer", type=Path, metavar="LLAMA_BIN")
    for test, reserve in PEER_RESERVE.items():
        parser.add_argument(f"--{test}-flags", nargs="+", default=PEER_FLAGS[test], help="llama-bench's")
        parser.add_argument(f"--{test}-reserve", type=float, default=reserve, help="GiB beside its weights")
    options = parser.parse_args()
    with closing(Ours(options)) as ours:
        for test in options.tests:
            with ExitStack() as stack:
                sets = getattr(options, f"{test}_flags") if options.peer else []
                peers = [stack.enter_context(closing(fitted_peer(options, test, flags))) for flags in sets]
                compare(ours, peers, test, options.rounds)
        ours.report()


if __name__ == "__main__":
    main()
