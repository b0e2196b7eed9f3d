import pytest
import torch
import transformers
from torch.nn.attention.flex_attention import create_block_mask

from forerun.backends.reference import ReferenceBackend
from forerun.models import read_architecture
from forerun.train.layers import span_mask, tiled_mask
from forerun.train.teacher import Teacher
from forerun.weights.source import open_checkpoint
from tests.support.converted import CONVERTED, HYBRIDS, converted_path
from tests.support.hybrid import hybrid_folder
from tests.support.logits import file_logits
from tests.support.tiny import tiny_folder

CPU = torch.device("cpu")


def load(source):
    return Teacher(read_architecture(open_checkpoint(source, quant="none")), CPU)


def assert_matches_transformers(teacher, folder):
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    conversations = [torch.randint(288, (length,), generator=generator) for length in (45, 1, 30)]
    with torch.no_grad():
        outputs = [reference(tokens[None], output_hidden_states=True) for tokens in conversations]

    positions = torch.cat([torch.arange(len(tokens)) for tokens in conversations])
    taps, states = teacher.forward(torch.cat(conversations), positions, [0])
    close = {"atol": 2e-4, "rtol": 1e-4}
    torch.testing.assert_close(taps, torch.cat([each.hidden_states[1][0] for each in outputs]), **close)
    logits = torch.cat([each.logits[0] for each in outputs])
    torch.testing.assert_close(states @ teacher.head.T, logits, **close)

    # Two rows go through the same conversations in opposite orders, reusing their cells.
    tokens, cache = torch.cat(conversations), teacher.new_cache(2, 64)
    order = torch.arange(len(tokens))
    for rows in torch.stack([order, order.roll(30)], 1):
        torch.testing.assert_close(
            teacher.decode(tokens[rows], positions[rows], cache), logits[rows], **close
        )


@pytest.mark.parametrize("family", ["llama", "llama3", "mistral", "qwen2", "qwen3"])
def test_a_folder_matches_transformers(family, tmp_path):
    assert_matches_transformers(load(tiny_folder(family, tmp_path)), tmp_path)


@pytest.mark.parametrize("name", ["llama3", "qwen2", "qwen3", "llama-fused-split"])
def test_a_converted_gguf_matches_transformers(name, tmp_path):
    assert_matches_transformers(load(converted_path(name)), CONVERTED[name].folder(tmp_path))


@pytest.mark.parametrize("ratio", [1, 3])
def test_a_hybrid_folder_matches_transformers(ratio, tmp_path):
    assert_matches_transformers(load(hybrid_folder(tmp_path, ratio=ratio)), tmp_path)


@pytest.mark.parametrize("name", [name for name in HYBRIDS if name.endswith("mtp")])
def test_a_hybrid_gguf_matches_the_engine(name):
    """Conversations start at a chunk's edge and inside one, and run over several."""
    path, generator = converted_path(name), torch.Generator().manual_seed(0)
    conversations = [torch.randint(288, (length,), generator=generator) for length in (64, 2, 150, 9)]
    positions = torch.cat([torch.arange(len(tokens)) for tokens in conversations])
    teacher = load(path)
    logits = teacher.forward(torch.cat(conversations), positions, [0])[1] @ teacher.head.T
    expected = [torch.tensor(file_logits(ReferenceBackend(), path, each.tolist())) for each in conversations]
    torch.testing.assert_close(logits, torch.cat(expected), atol=1e-3, rtol=1e-3)


def test_the_gpu_mask_shows_the_same_keys_as_the_cpu_mask():
    rows = torch.arange(896)
    stop = (rows // 7 * 5).clamp(min=1)
    spans = (stop // 200 * 200, stop, 640 + rows // 7 * 7, 7, 1536)
    dense, tiled = span_mask(*spans), tiled_mask(*spans)
    assert torch.equal(tiled.mask_mod(0, 0, rows[:, None], torch.arange(1536)), dense)
    needed = create_block_mask(tiled.mask_mod, 1, 1, 896, 1536, device="cpu").to_dense()
    assert (tiled.to_dense() >= needed).all()
    assert tiled.to_dense().sum() < 0.5 * needed.numel()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("hybrid", [False, True])
def test_a_gpu_agrees_with_the_cpu(hybrid, tmp_path):
    folder = hybrid_folder(tmp_path) if hybrid else tiny_folder("mistral", tmp_path)
    architecture = read_architecture(open_checkpoint(folder, quant="none"))
    tokens, positions = torch.randint(288, (256,)), torch.arange(256) % 128
    cpu, gpu = Teacher(architecture, CPU), Teacher(architecture, torch.device("cuda", 0))
    expected = cpu.forward(tokens, positions, [0])[1] @ cpu.head.T
    tokens, positions, cache = tokens.cuda(), positions.cuda(), gpu.new_cache(2, 128)
    steps = [
        gpu.decode(tokens[step::128].clone(), positions[step::128].clone(), cache) for step in range(128)
    ]
    for logits in (gpu.forward(tokens, positions, [0])[1] @ gpu.head.T, torch.stack(steps, 1).flatten(0, 1)):
        assert (logits.cpu() - expected).norm() < 0.03 * expected.norm()
