"""Regenerate tests/data/*.gguf: the tiny test models, as llama.cpp's own converter writes them.

    python tools/make_gguf_fixtures.py PATH/TO/llama.cpp [NAME ...]

It needs the `test` extra, for the converter's torch and transformers.
"""

import argparse
import multiprocessing
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))


def main() -> None:
    parser = argparse.ArgumentParser(description="Regenerate tests/data/*.gguf.")
    parser.add_argument("checkout", type=Path, help="a llama.cpp source tree")
    parser.add_argument("names", nargs="*", help="only these fixtures")
    arguments = parser.parse_args()
    checkout = arguments.checkout
    converter = checkout / "convert_hf_to_gguf.py"
    if not converter.is_file():
        parser.error(f"{converter} does not exist")

    import tests.support  # noqa: F401 (before gguf-py's `tests`)

    sys.path[:0] = [str(checkout), str(checkout / "gguf-py")]
    from tests.support import converted

    fixtures = converted.CONVERTED | converted.HYBRIDS | converted.HEAD_ONLY
    fixtures |= converted.SPARSE | converted.DEEPSEEK | converted.FUSED_HYBRID | converted.BUILT

    import transformers.models.auto.tokenization_auto  # noqa: F401 (slow, so before the forks)
    from conversion import gemma, glm, muse_glimmer, phi
    from conversion.base import TextModel

    # These would insist on their families' own tokenizers.
    for model in (
        gemma.Gemma4Model,
        glm.Glm4MoeModel,
        glm.Glm4MoeLiteModel,
        muse_glimmer.MuseGlimmerModel,
        phi.Phi3MiniModel,
    ):
        model.set_vocab = TextModel._set_vocab_gpt2

    # The converter knows pre-tokenizers by hashes of real vocabularies. Ours splits as SmolLM2's does.
    with mock.patch.object(TextModel, "get_vocab_base_pre", return_value="smollm"):
        for name, fixture in fixtures.items():
            if arguments.names and name not in arguments.names:
                continue
            with tempfile.TemporaryDirectory() as scratch:
                folder = fixture.folder(Path(scratch, name))
                output = ["--outtype", "bf16", "--outfile", str(converted.DATA / f"{name}.gguf")]
                sys.argv = [str(converter), str(folder), *output, *fixture.flags]
                # The converter keeps its flags in class attributes, so each run needs a process of its own.
                run = multiprocessing.get_context("fork").Process(
                    target=runpy.run_path, args=(str(converter), None, "__main__")
                )
                run.start()
                run.join()
                if run.exitcode:
                    sys.exit(f"converting {name} failed")


if __name__ == "__main__":
    main()
