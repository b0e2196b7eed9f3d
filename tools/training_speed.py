"""The tokens a second and the memory of training's two phases, for a model that needs no tokenizer.

    python tools/synthetic_gguf.py 35b-a3b 35b.gguf
    python tools/training_speed.py 35b.gguf --memory 32

It uses the plan that `forerun train` would, on random conversations of a usual length. The memory is the most
that torch held, plus the trainer's allowance for the driver.
"""

import argparse
import time
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import torch

from forerun.models.source import Source
from forerun.train import corpus, plan, scripts
from forerun.train.learner import Learner
from forerun.train.network import Network
from forerun.train.process_group import join_team
from forerun.train.student import Student
from forerun.train.teacher import Teacher
from forerun.train.writer import Writer
from forerun.util.memory import format_bytes

PROMPT, REPLY = 150, 300  # tokens


def timed(work, device, profile):
    """The seconds that it takes, and the memory so far."""
    gpu = device.type == "cuda"
    wait = torch.cuda.synchronize if gpu else lambda: None
    with (
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        if profile
        else nullcontext() as trace
    ):
        wait()
        started = time.perf_counter()
        work()
        wait()
        seconds = time.perf_counter() - started
    for kernel in (
        sorted(trace.key_averages(), key=lambda each: -each.device_time_total)[:profile] if trace else ()
    ):
        print(f"  {kernel.device_time_total / 1e6 / seconds:6.1%} {kernel.count:6} {kernel.key[:150]}")
    return seconds, format_bytes(
        torch.cuda.max_memory_reserved() + plan.DRIVER_BYTES
    ) if gpu else "the host's memory"


def time_writing(teacher, sizes, steps, profile):
    nothing = np.zeros(teacher.config.vocab_size, np.bool_)
    program = np.array([scripts.REPLY, 0, scripts.END, scripts.END])
    script = scripts.Scripts(
        program, np.array([0]), np.tile(nothing, (len(scripts.SPANS), 1)), nothing, nothing
    )
    writer = Writer(teacher, script, sizes.rows, sizes.length)
    writer._token.random_(teacher.config.vocab_size)  # or all rows would choose the same experts
    writer.write(1)
    writer._position.random_(min(2 * plan.TYPICAL_CONTEXT, sizes.length - steps - 1))
    seconds, memory = timed(lambda: writer.write(steps), teacher.device, profile)
    print(f"writing: {steps * sizes.rows / seconds:,.0f} t/s in {memory}", flush=True)


def time_training(teacher, shape, sizes, processes, profile):
    rng, replies = np.random.default_rng(0), np.arange(PROMPT + REPLY) >= PROMPT
    texts = rng.integers(shape.vocab_size, size=(200, len(replies)), dtype=np.int32)
    conversations = [corpus.Conversation(text, replies, False) for text in texts]
    batches = corpus.shuffled(
        conversations, sizes.tokens, teacher.context, scripts.Turns((), (), (), ()), rng
    )
    with teacher.device:
        student = Student(Network(shape), teacher)
    learner = Learner(student, sizes, corpus.token_counts(conversations, shape.vocab_size), processes)
    lessons, steps = learner.lessons(batches, rng), sizes.visits * -(-4 // sizes.visits)
    for _ in range(sizes.lessons * (sizes.visits + 1) // 2):  # until all the lessons are held
        next(lessons)
    learner.step(*next(lessons), 0.9)  # it compiles, and rounds as the last steps do
    seconds, memory = timed(
        lambda: [learner.step(*next(lessons), 0.5) for _ in range(steps)], teacher.device, profile
    )
    print(
        f"training: {steps / sizes.visits * sizes.tokens / seconds:,.0f} t/s, or {steps / seconds:.1f} steps "
        f"and {steps * sizes.anchors / seconds:,.0f} blocks a second, in {memory}",
        flush=True,
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--memory", type=float, metavar="GIB")
    parser.add_argument("--steps", type=int, default=24, help="of writing")
    parser.add_argument("--profile", type=int, default=0, metavar="N", help="list the N costliest kernels")
    given = parser.parse_args(arguments)

    architecture, started = Source(given.model, "none").architecture, time.perf_counter()
    no_tokenizer = SimpleNamespace(name=given.model, control_ids=set(), stop_ids=set())
    shape, limit = (
        plan.choose_shape(architecture, no_tokenizer, 4),
        given.memory and int(given.memory * 2**30),
    )
    with join_team("auto") as processes:
        device, free = processes.device, plan.free_memory(processes.device, limit)
        sizes = plan.make_plan(architecture, shape, device, free)
        if device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(free / torch.cuda.mem_get_info()[1])
        teacher = Teacher(architecture, device, sizes.quantized, fp8=sizes.fp8)
        print(f"{given.model} loaded in {time.perf_counter() - started:.1f} s: {sizes}", flush=True)
        time_writing(teacher, sizes, given.steps, given.profile)
        torch.cuda.empty_cache()
        time_training(teacher, shape, sizes, processes, given.profile)


if __name__ == "__main__":
    main()
