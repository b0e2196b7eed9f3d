import os
import shutil
import subprocess
import sys

import pytest
import torch

from forerun.config.extras import install_command
from forerun.weights.source import open_checkpoint
from tests.support.converted import converted_path

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from forerun.cli import main; main()"

# Each process saves its last weights and batch.
ON_EACH_RANK = """
import os, torch
from forerun.cli import main
from forerun.train.learner import Learner

step = Learner.step

def spy(self, lesson, *rest):
    loss = step(self, lesson, *rest)
    torch.save((self.network.state_dict(), lesson.tokens.tolist()), f"rank{os.environ['RANK']}.pt")
    return loss

Learner.step = spy
main()
"""


def python(*arguments, cwd):
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300)


def test_two_processes_train_one_drafter_on_different_batches(tmp_path):
    (tmp_path / "spy.py").write_text(ON_EACH_RANK)
    (tmp_path / "mine.jsonl").write_text('{"prompt": "Hello"}\r\n\r\n', "utf-16")
    (tmp_path / "notes.txt").write_text("Some notes.\n")
    result = python(
        *(
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr",
            "127.0.0.1",
            "--nproc-per-node",
            "2",
        ),
        *("spy.py", "train", "-m", converted_path("qwen3"), "-o", "d.gguf", "--minutes", "0.03"),
        *("--no-store", "--layers", "1", "--device", "cpu", "--prompts", "mine.jsonl", "--text", "notes.txt"),
        cwd=tmp_path,
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("(2 processes)") == result.stderr.count("Wrote d.gguf") == 1
    (first, first_batch), (second, second_batch) = (
        torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1)
    )
    assert first_batch != second_batch
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert open_checkpoint(tmp_path / "d.gguf").metadata["dflash.block_count"] == 1


def test_without_torch_it_names_the_extra(tmp_path):
    result = python("-c", WITHOUT_TORCH, "train", "-o", "d.gguf", cwd=tmp_path)
    assert result.returncode == 1
    assert result.stderr == f"error: training needs torch: {install_command('train')}\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--minutes", "nan"], "--minutes must be above 0"),
        (["other.gguf"], "not both other.gguf and model.gguf"),
        (["--from", "auto", "--convolutions"], "takes no --convolutions"),
        (["--from", "model.gguf"], "--from takes a DSpark, DFlash or DFlash2 drafter"),
        (["--from", ""], "--from must name a drafter"),
        (["--conversations", "empty.txt"], "must name a folder"),
        (["--device", "tpu"], "--device must be one of"),
        (["-o", "model.gguf"], "model.gguf exists and is not a drafter"),
        (["-o", "."], "must name a .gguf file"),
        (["-o", "empty.txt/d.gguf"], "cannot write empty.txt/d.gguf"),
        (["--text", "empty.txt"], "empty.txt holds no text"),
        (["--prompts", "absent.jsonl"], "cannot read absent.jsonl"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(tmp_path, arguments, cause):
    shutil.copy(converted_path("qwen3"), tmp_path / "model.gguf")
    (tmp_path / "empty.txt").touch()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = python("-m", "forerun", "train", "-m", "model.gguf", "-o", "d.gguf", *arguments, cwd=tmp_path)
    assert result.returncode == 1
    assert cause in result.stderr
    assert result.stderr.count("\n") == 1
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
