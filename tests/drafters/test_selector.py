"""DFlash2's path, against the specification of drawing a token."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.backends.reference.sampling import sample
from forerun.contracts.drafter import Decoding
from forerun.contracts.policy import Policy
from forerun.contracts.sampling import Path, Sampling, plan_draws
from forerun.drafters.dspark.selector import choose_path

SAMPLINGS = st.builds(
    Sampling,
    temperature=st.sampled_from([0.0, 0.5, 1.3]),
    top_k=st.sampled_from([0, 1, 3, 40]),
    top_p=st.sampled_from([1.0, 0.9, 0.4]),
    min_p=st.sampled_from([0.0, 0.2]),
    frequency_penalty=st.sampled_from([0.0, 0.7]),
    presence_penalty=st.sampled_from([0.0, 1.5]),
    seed=st.integers(0, 1 << 30),
)


@settings(max_examples=60)
@given(SAMPLINGS, st.integers(0, 99))
def test_each_choice_is_what_the_target_would_draw_from_those_scores(sampling, seed):
    random = np.random.default_rng(seed)
    text = random.integers(0, 12, 15).tolist()
    tokens = np.sort([random.choice(12, 6, replace=False) for _ in range(4)]).astype(np.int32)
    scores = random.normal(0, 1.5, (4, 6, 6)).astype(np.float32)
    path = choose_path(Decoding(text, 7, sampling, 99, Policy(), ()), tokens, scores)
    for place, ids in enumerate(tokens):
        draws = plan_draws([Path(sampling, text, 7, [99] * place)])
        assert sample(scores[place, path[place]][None], draws, ids).tokens == [ids[path[place + 1]]]
