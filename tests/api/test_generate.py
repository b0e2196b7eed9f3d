import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import forerun
from forerun.engine import Engine
from forerun.generation.reply import Reply
from forerun.generation.worker import Worker
from forerun.text.tokenizer.encoder import Encoder
from tests.support.drafters import drafter_config, drafter_weights, write_deepspec

PROMPTS = ["one", "two two two two two", [{"role": "user", "content": "three"}], [5, 6, 7]]


class Steps:
    """Watches every engine, and can hold it at its third step."""

    def __init__(self, monkeypatch):
        self.requests = []
        self.count = 0
        self.held, self.cancelling = threading.Event(), threading.Event()
        self.at_third = self.hold
        submit, step = Engine.submit, Engine.step
        cancel = Worker.cancel

        def watched_submit(engine, *args, **kwargs):
            self.requests.append(submit(engine, *args, **kwargs))
            return self.requests[-1]

        def watched_step(engine):
            self.count += 1
            if self.count == 3:
                self.at_third()
            return step(engine)

        def watched_cancel(worker, reply):
            cancel(worker, reply)
            self.cancelling.set()

        monkeypatch.setattr(Engine, "submit", watched_submit)
        monkeypatch.setattr(Engine, "step", watched_step)
        monkeypatch.setattr(Worker, "cancel", watched_cancel)

    def hold(self):
        """Until the caller has asked for a cancellation."""
        self.held.set()
        self.cancelling.wait(30)


@pytest.fixture
def steps(llm, monkeypatch):
    gc.collect()
    return Steps(monkeypatch)


def test_importing_loads_nothing_heavy():
    code = "import sys, forerun; print({'numpy', 'numba', 'tokenizers', 'typer'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_greedy_reply_matches_transformers(folder):
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello there"}]
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(folder).generate(
        **inputs, max_new_tokens=12, do_sample=False
    )
    expected = output[0, inputs["input_ids"].shape[1] :].tolist()
    with forerun.load(folder, backend="reference", quant="none") as llm:
        reply = llm.generate("Hello there", system="Be brief.", temperature=0, max_tokens=12)
    assert reply.tokens == expected
    assert reply.text == tokenizer.decode(expected, skip_special_tokens=True)
    assert reply.prompt_tokens == inputs["input_ids"].shape[1]


def test_every_form_of_a_prompt_gives_the_same_reply(llm):
    raw = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    expected = llm.generate("Hello").tokens
    assert llm.generate([{"role": "user", "content": parts}]).tokens == expected
    assert llm.generate(raw, raw_prompt=True).tokens == expected
    assert llm.generate(llm.tokenizer.encode(raw)).tokens == expected


def test_a_stream_joins_to_the_whole_reply(llm):
    stream = llm.stream("Hello", max_tokens=100)
    pieces = list(stream)
    assert len(pieces) > 1
    assert "".join(pieces) == stream.result().text == llm.generate("Hello", max_tokens=100).text
    assert (stream.result().finish_reason, len(stream.result().tokens)) == ("length", 100)
    assert list(stream) == []


def test_prompts_together_and_from_threads_equal_each_alone(llm):
    alone = [llm.generate(prompt, speculate=False).tokens for prompt in PROMPTS] * 5
    assert [reply.tokens for reply in llm.generate_many(PROMPTS * 5)] == alone
    with ThreadPoolExecutor(6) as pool:
        assert [reply.tokens for reply in pool.map(llm.generate, PROMPTS * 5)] == alone


def test_a_drawn_seed_is_reported_and_repeats_the_reply(folder):
    with forerun.load(folder, max_tokens=24, ignore_eos=True) as llm:
        first, second = llm.generate_many(["Hello", "Hello"])
        assert first.seed != second.seed
        assert first.tokens != second.tokens
        assert llm.generate("Hello", seed=first.seed).tokens == first.tokens


def test_a_stop_string_cuts_text_and_tokens(llm):
    whole = llm.generate("Hello", max_tokens=60)
    stop = whole.text[20:23]
    stream = llm.stream("Hello", max_tokens=60, stop=[stop, "never seen"])
    assert "".join(stream) == whole.text[: whole.text.index(stop)]
    cut = stream.result()
    assert cut.finish_reason == "stop"
    assert cut.tokens == whole.tokens[: len(cut.tokens)]
    assert len(cut.tokens) < 40


def test_an_end_of_turn_token_ends_the_reply(llm):
    endless = llm.generate("Hello", temperature=50, max_tokens=1500).tokens
    end = next(i for i, token in enumerate(endless) if token in (0, 2))
    reply = llm.generate("Hello", temperature=50, max_tokens=1500, ignore_eos=False)
    assert (reply.finish_reason, reply.tokens) == ("stop", endless[: end + 1])
    assert "<|" not in reply.text


def test_logprobs(llm):
    assert llm.generate("Hello").logprobs is None
    reply = llm.generate("Hello", temperature=0, logprobs=3)
    assert [each.token for each in reply.logprobs] == reply.tokens
    assert all(len(each.top) == 3 and each.top[0] == (each.token, each.logprob) for each in reply.logprobs)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ([], "empty"),
        (None, "a prompt is text"),
        (b"bytes", "a prompt is text"),
        (["a", "b"], "a prompt is text"),
        ({"role": "user", "content": "a"}, "a prompt is text"),
        ([{"content": "a"}], 'message 1 has no "role"'),
        ([{"role": "user", "content": [{"type": "image"}]}], '"content" of message 1'),
        ([1, 288], "token id 288"),
        ([-1], "token id -1"),
        ([1] * 4096, "4096 tokens"),
        ("x" * 2_000_000, "leaves no room"),
    ],
    ids=range(12),
)
def test_bad_prompts_are_refused_at_once(llm, prompt, message):
    with pytest.raises(forerun.PromptError, match=message):
        llm.stream(prompt)


def test_one_bad_prompt_starts_none(llm, steps):
    with pytest.raises(forerun.ContextError, match=r"^prompts\[1\]: the prompt has") as refusal:
        llm.generate_many(["fine", "x" * 5000])
    assert refusal.value.tokens == llm.count_tokens("x" * 5000) > refusal.value.context
    with pytest.raises(forerun.PromptError, match=r"^prompts\[2\]: the prompt is empty"):
        llm.generate_many(["fine", "fine", ""])
    assert steps.requests == []


@pytest.mark.parametrize("way", ["break", "drop", "close"])
def test_abandoning_a_stream_cancels_its_request(llm, steps, way):
    stream = llm.stream("Hello", max_tokens=3000)
    assert steps.held.wait(30)
    if way == "break":
        for _ in stream:
            break
    elif way == "drop":
        del stream
    else:
        stream.close()
        assert stream.result().finish_reason == "cancelled"
    llm.generate("next")
    assert steps.requests[0].finish_reason == "cancelled"


def test_cancelling_a_task_cancels_its_request(llm, steps):
    async def abandon():
        task = asyncio.create_task(llm.agenerate("Hello", max_tokens=3000))
        await asyncio.to_thread(steps.held.wait, 30)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(abandon())
    llm.generate("next")
    assert steps.requests[0].finish_reason == "cancelled"


def test_only_the_replies_that_a_step_moved_are_visited(llm, steps, monkeypatch):
    visits, publish = [], Reply.publish
    monkeypatch.setattr(Reply, "publish", lambda *arguments: visits.append(publish(*arguments)))
    steps.at_third = lambda: None
    llm.generate_many([[5, 6]] * 200, max_tokens=2, speculate=False)
    assert len(visits) == 400


@pytest.mark.parametrize("raw", [False, True])
def test_a_huge_prompt_is_refused_before_most_of_it_is_tokenized(llm, monkeypatch, raw):
    lengths, run = [], Encoder._run
    monkeypatch.setattr(
        Encoder, "_run", lambda self, text, *a, **k: lengths.append(len(text)) or run(self, text, *a, **k)
    )
    with pytest.raises(forerun.ContextError):
        llm.generate("word " * 200_000, raw_prompt=raw)
    assert 0 < sum(lengths) < 100_000


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_to_load_its_own_model(llm):
    if not (child := os.fork()):
        signal.alarm(30)
        try:
            llm.generate("Hello")
        except forerun.ForerunError as error:
            llm.close()
            os._exit(0 if "load it in the child" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert llm.generate("Hello").tokens


@pytest.mark.parametrize("drafter", ["lookup", "model", "dspark", "mtp"])
def test_closing_frees_the_weights_without_the_garbage_collector(folder, tmp_path, monkeypatch, drafter):
    watched, build, config = {}, Engine.__init__, drafter_config()
    settings = {
        "lookup": {},
        "model": {"draft_model": folder},
        "dspark": {"draft_model": write_deepspec(tmp_path / "block", config, drafter_weights(config))},
        "mtp": {"model": Path(__file__).parents[1] / "data" / "qwen35-x1-mtp.gguf"},
    }[drafter]

    def watching(engine, backend, model, **options):
        build(engine, backend, model, **options)
        held = {"engine": engine, "backend": backend, "model": model, "K/V": engine.runner.state}
        watched.update({name: weakref.ref(each) for name, each in held.items()})

    monkeypatch.setattr(Engine, "__init__", watching)
    gc.disable()
    try:
        llm = forerun.load(**{"model": folder, **settings}, max_tokens=8, scheduler_cache=True)
        assert drafter in llm.drafters
        watched["files"] = weakref.ref(llm._model.plan.source.checkpoint)
        stream = llm.stream([5, 6, 7])
        reply = stream.result()
        llm.close()
        assert [name for name, alive in watched.items() if alive()] == []
    finally:
        gc.enable()
    assert "".join(stream) == reply.text


def test_ctrl_c_cancels_the_request_and_spares_the_engine(llm, monkeypatch):
    expected = llm.generate("Hello").tokens
    steps = Steps(monkeypatch)

    def interrupt():
        signal.raise_signal(signal.SIGINT)
        steps.hold()

    steps.at_third = interrupt
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.generate("Hello", max_tokens=3000)
    finally:
        signal.signal(signal.SIGINT, before)
    assert llm.generate("Hello").tokens == expected
    assert steps.requests[0].finish_reason == "cancelled"


def test_a_failing_step_reaches_the_caller(folder, steps):
    steps.at_third = lambda: 1 / 0
    with forerun.load(folder, ignore_eos=True) as llm:
        with pytest.raises(ZeroDivisionError):
            list(llm.stream("Hello"))
        with pytest.raises(forerun.ForerunError, match="load the model again"):
            llm.generate("Hello")


@pytest.mark.parametrize("method", ["_watch", "publish", "finish"])
def test_a_reply_that_fails_leaves_the_others_and_the_model(llm, monkeypatch, method):
    expected, sound = llm.generate("one").tokens, getattr(Reply, method)
    monkeypatch.setattr(Reply, method, lambda self, x: 1 / 0 if self.job.ids == [5, 6, 7] else sound(self, x))
    neighbour = llm.stream("one")
    with pytest.raises(ZeroDivisionError):
        llm.generate([5, 6, 7])
    assert neighbour.result().tokens == expected
    assert llm.generate("one").tokens == expected


def test_closing_ends_requests_and_threads(folder):
    before = set(threading.enumerate())
    with forerun.load(folder, ignore_eos=True, backend="reference") as llm:
        stream = llm.stream("Hello")
    assert stream.result().finish_reason == "cancelled"
    assert set(threading.enumerate()) <= before
    llm.close()
    with pytest.raises(forerun.ForerunError, match="closed"):
        llm.generate("Hello")


def test_a_dropped_model_lives_as_long_as_its_stream(folder):
    before = set(threading.enumerate())
    stream = forerun.load(folder, ignore_eos=True).stream("Hello", max_tokens=30)
    gc.collect()
    assert len(stream.result().tokens) == 30
    del stream
    gc.collect()
    assert set(threading.enumerate()) <= before


def test_a_role_may_be_typed_in_capitals(llm):
    typed, plain = ([{"role": role, "content": "Hello"}] for role in (" User ", "user"))
    options = {"seed": 1, "max_tokens": 1, "logprobs": 1}
    assert llm.generate(typed, **options).logprobs == llm.generate(plain, **options).logprobs
