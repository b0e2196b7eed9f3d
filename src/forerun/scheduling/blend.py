"""One draft from two opinions: a network's guesses, and lookup's free guess after each of them.

Agreement raises a token's chance and dissent lowers it. Where lookup dissents, its token starts a branch of
its own; in a chain, it takes over if it is the likelier. It also goes on past the network's last guesses.
"""

from collections import defaultdict

from forerun.contracts.drafter import ANCHOR, Draft, Hint
from forerun.scheduling.odds import MOST, chance_of, log_odds
from forerun.scheduling.trees import Option, grow

Node = tuple[int | None, Hint, int | None]
"""The network's guess, unless this is one of lookup's; the hint before it; and its token."""

# Logistic regressions on (1, the draft's log odds, the hint's), fitted by tools/tune_speculation.py.
AGREED = (0.6, 0.9, 0.21)
DOUBTED = (-0.43, 0.93, -0.3)
DISSENT = (-1.82, -0.4, 0.9)


def _chance(weights: tuple[float, float, float], drafted: float, hinted: float) -> float:
    return chance_of(weights[0] + weights[1] * drafted + weights[2] * hinted)


def blend(draft: Draft, hint: Hint, source: str, limit: int, floor: float, branches: bool = False) -> Draft:
    """`source` names the hint's drafter. Ends at `limit` tokens, or once survival is below `floor`."""
    children: dict[int | None, list[int]] = defaultdict(list)
    for guess, parent in enumerate(draft.parent_of_each):
        children[parent].append(guess)

    def options(node: Node) -> list[Option[Node]]:
        parent, hint, last = node
        hint = hint if last is None else hint.after(last)
        own = {draft.tokens[guess]: guess for guess in children[parent]}
        chances = {token: draft.chances[guess] for token, guess in own.items()}
        if hint.token is not None:
            chances = _with_hint(chances, hint.token, hint.chance)
        return [
            (
                chance,
                token,
                draft.sources[own[token]] if token in own else source,
                (own.get(token), hint, token),
            )
            for token, chance in chances.items()
        ]

    root: Node = ANCHOR, hint, None
    return grow(root, options, limit, floor, branches)


def _with_hint(chances: dict[int, float], hinted: int, chance: float) -> dict[int, float]:
    """The first of `chances` is the network's own choice. Its other guesses share what that one leaves."""
    if not chances:
        return {hinted: chance}
    first, claimed = next(iter(chances.items()))
    odds = log_odds(claimed), log_odds(chance)
    blended = _chance(AGREED if hinted == first else DOUBTED, *odds)
    dissent = 0.0 if hinted == first else _chance(DISSENT, *odds)
    scale = max(0.0, 1 - blended - dissent) / (1 - min(claimed, MOST))
    chances = {token: min(each * scale, MOST) for token, each in chances.items()} | {first: blended}
    if dissent:
        chances[hinted] = min(chances.get(hinted, 0.0) + dissent, MOST)
    return chances
