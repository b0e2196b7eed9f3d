"""The dialects, and the choice among them by what a model's chat template writes."""

from forerun.text.tools.dialect import Dialect
from forerun.text.tools.dialects.deepseek import DEEPSEEK4, DEEPSEEK31, DEEPSEEK32, DEEPSEEK_R1
from forerun.text.tools.dialects.fallback import FALLBACK
from forerun.text.tools.dialects.gemma4 import GEMMA4
from forerun.text.tools.dialects.glm import GLM45, GLM47
from forerun.text.tools.dialects.granite import GRANITE
from forerun.text.tools.dialects.harmony import HARMONY
from forerun.text.tools.dialects.hermes import QWEN3, SMOLLM3
from forerun.text.tools.dialects.llama3 import LLAMA3
from forerun.text.tools.dialects.mistral import MISTRAL, MISTRAL_LIST, MISTRAL_THINKING
from forerun.text.tools.dialects.muse import MUSE
from forerun.text.tools.dialects.phi4 import PHI4
from forerun.text.tools.dialects.qwen35 import QWEN35

DIALECTS = (
    DEEPSEEK32,
    DEEPSEEK4,
    DEEPSEEK_R1,
    DEEPSEEK31,
    MUSE,
    HARMONY,
    GEMMA4,
    MISTRAL_THINKING,
    MISTRAL,
    MISTRAL_LIST,
    GLM47,
    GLM45,
    QWEN35,
    QWEN3,
    SMOLLM3,
    GRANITE,
    PHI4,
    LLAMA3,
    FALLBACK,
)
"""Where a template has the marks of two, the more particular comes first."""


def detect_dialect(template: str) -> Dialect:
    return next(dialect for dialect in DIALECTS if all(mark in template for mark in dialect.marks))
