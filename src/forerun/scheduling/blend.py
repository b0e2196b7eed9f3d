"""One draft from two opinions: a network's block, and lookup's free guess at each place along it.

Agreement raises a token's chance and dissent lowers it. Where lookup's token is the likelier it takes over,
and it also goes on past the block's end.
"""

from forerun.contracts.drafter import Draft, Hint
from forerun.scheduling.odds import chance_of, log_odds

# Logistic regressions on (1, the draft's log odds, the hint's), fitted by tools/tune_speculation.py.
AGREED = (0.6, 0.9, 0.21)
DOUBTED = (-0.43, 0.93, -0.3)
DISSENT = (-1.82, -0.4, 0.9)


def _chance(weights: tuple[float, float, float], drafted: float, hinted: float) -> float:
    return chance_of(weights[0] + weights[1] * drafted + weights[2] * hinted)


def blend(draft: Draft, hint: Hint, source: str, limit: int, floor: float) -> Draft:
    """`source` names the hint's drafter. Ends at `limit` tokens, or once survival is below `floor`."""
    tokens: list[int] = []
    chances: list[float] = []
    own, survival = min(len(draft.tokens), limit), 1.0
    for k in range(limit):
        if k:
            hint = hint.after(tokens[-1])
        if k >= own:
            if hint.token is None:
                break
            token, chance = hint.token, hint.chance
        else:
            token, chance = draft.tokens[k], draft.chances[k]
            if hint.token is not None:
                odds = log_odds(chance), log_odds(hint.chance)
                chance = _chance(AGREED if hint.token == token else DOUBTED, *odds)
                if hint.token != token and (other := _chance(DISSENT, *odds)) > chance:
                    token, chance, own = hint.token, other, k
        tokens.append(token)
        chances.append(chance)
        survival *= chance
        if survival < floor:
            break
    own = min(own, len(tokens))
    return Draft(tokens, chances, [*draft.sources[:own], *[source] * (len(tokens) - own)])
