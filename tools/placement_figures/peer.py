"""llama-bench, which is stopped between its tests so that it can take turns without loading again."""

import json
import signal
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections import Counter

from forerun.backends.cpu import cores
from forerun.backends.split.placement import part_of
from forerun.models.source import Source
from tools.placement_figures import GIB, PROMPT
from tools.placement_figures.peak import Peak


class Peer:
    """The first `layers` have their feed-forward weights on the CPU. A first test shows its peak."""

    def __init__(self, options: Namespace, test: str, flags: str, layers: int, suffix: str) -> None:
        self.name = f"llama.cpp with {flags} and {layers} layers on the CPU"
        on_cpu = rf"blk\.({'|'.join(map(str, range(layers)))})\.ffn_(up|down|gate){suffix}\.weight=CPU"
        first, later = (2, options.tokens) if test == "decoding" else (PROMPT, PROMPT)
        counts = ",".join(map(str, [first, *[later] * (options.rounds + 2)]))
        work = ["-p", 0, "-n", counts] if test == "decoding" else ["-p", counts, "-n", 0, "-ub", PROMPT]
        command = [options.peer / "llama-bench", "-m", options.model, "-t", cores.default_threads()]
        command += ["-fa", "on", "-r", 1, "-o", "jsonl", "-ot", on_cpu, *work, *flags.split()]
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(map(str, command), stdout=subprocess.PIPE, stderr=self._errors)
        try:
            watch = Peak(self._process.pid)
            self.speed()
            self.peak = watch.stop()
        except BaseException:
            self.close()
            raise

    def speed(self) -> float:
        """Of its next test. It is stopped while it makes the context for the one after."""
        self._process.send_signal(signal.SIGCONT)
        if not (line := self._process.stdout.readline()).startswith(b"{"):
            self._process.communicate()
            self._errors.seek(0)
            sys.exit(f"llama-bench failed:\n{self._errors.read()[-2000:]}")
        self._process.send_signal(signal.SIGSTOP)
        return json.loads(line)["avg_ts"]

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()
        self._errors.close()


def fitted_peer(options: Namespace, test: str, flags: str) -> Peer:
    """It is loaded again if its peak shows that it was over the cap, or had room for another layer."""
    weights, sizes = Source(str(options.model)).architecture.weights, Counter()
    for name in weights.keys() - {"token_embd.weight"}:
        part = part_of(name, weights)
        sizes[part.layer if part.feed_forward else None] += weights[name].nbytes / GIB
    kept = [sum(sizes.values()) - sum(sizes[n] for n in range(count)) for count in range(len(sizes))]
    suffix, too_few = "_exps" * any("_exps" in name for name in weights), 0

    def fewest(reserve: float) -> int:
        fitting = [n for n, size in enumerate(kept) if n > too_few and size + reserve <= options.gib]
        if not fitting:
            sys.exit(f"llama.cpp needs {kept[-1] + reserve:.1f} GiB with all feed-forward weights on the CPU")
        return fitting[0]

    layers = fewest(getattr(options, f"{test}_reserve"))
    while True:
        peer = Peer(options, test, flags, layers, suffix)
        reserve, too_few = peer.peak - kept[layers], layers if peer.peak > options.gib else too_few
        print(f"{peer.name}: a peak of {peer.peak:.2f} GiB, {reserve:.2f} beside weights", flush=True)
        if fewest(reserve) == layers:
            return peer
        peer.close()
        layers = fewest(reserve)
