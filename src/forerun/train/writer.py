"""The target writes conversations, many at a time. A row that finishes one starts the next at once.

Every row follows a script, and all of a step is tensor arithmetic, so a GPU replays it as one graph.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.train.corpus import Conversation, Openings
from forerun.train.layers import with_kernel
from forerun.train.scripts import END, REPLY, SPANS, Scripts
from forerun.train.teacher import Teacher

REPLY_TEMPERATURES = (0.0, 0.0, 0.4, 0.7, 0.7)  # one is drawn for each conversation
USER_TEMPERATURE = 1.0
LOG_MIN_P = -4.5  # keeps a small model's questions coherent

# A step records `token * FLAGS` plus these, with the number of the row's opening times OPENING.
IS_REPLY, IS_FIRST, IS_GREEDY, OPENING, FLAGS = 1, 2, 4, 8, 256


@with_kernel
def draw(logits: Tensor, temperatures: Tensor, log_min_p: float) -> Tensor:
    temperatures = temperatures[:, None]
    likely = logits >= logits.amax(1, True) + log_min_p * temperatures
    gumbel = -(-torch.rand_like(logits).clamp(1e-10, 1 - 1e-7).log()).log()
    return torch.where(likely, logits + temperatures * gumbel, -torch.inf).argmax(1)


class Writer:
    def __init__(
        self, teacher: Teacher, scripts: Scripts, rows: int, length: int, openings: Openings = ()
    ) -> None:
        """No conversation grows past `length` tokens, not counting an opening that it shares."""
        device = teacher.device
        self._teacher, self._openings = teacher, [(), *openings]
        sizes = torch.tensor([*map(len, self._openings)], device=device)
        self._spans = torch.stack([sizes.cumsum(0) - sizes, sizes.cumsum(0)]) if openings else None
        self._sizes, self._ends = sizes, (sizes + length).clamp(max=teacher.context)
        self._script_openings = torch.from_numpy(_openings_of(scripts, self._openings)).to(device)
        self._program = torch.from_numpy(scripts.program).to(device)
        self._starts = torch.from_numpy(scripts.starts).to(device) + sizes[self._script_openings]
        self._breaks = torch.from_numpy(scripts.breaks).to(device)
        self._stops = torch.from_numpy(scripts.stops).to(device)
        self._newlines = torch.from_numpy(scripts.newlines).to(device)
        self._least = torch.tensor([span.least for span in SPANS.values()], device=device)
        self._most = torch.tensor([span.most for span in SPANS.values()], device=device)
        self._choices = torch.tensor(REPLY_TEMPERATURES, device=device)

        self._cache = teacher.new_cache(rows, length, openings)
        self._token, self._position, self._opening, self._written, self._record = (
            torch.zeros(rows, dtype=torch.int64, device=device) for _ in range(5)
        )
        self._pointer = torch.full_like(self._token, len(scripts.program) - 1)  # at an END
        self._temperature = torch.zeros(rows, device=device)
        self._open: list[NDArray[np.int64]] = [np.empty(0, np.int64)] * rows
        self._graph = self._capture() if device.type == "cuda" else None

    def write(self, steps: int) -> list[Conversation]:
        """Add `steps` tokens to every row, and return the conversations that this finished."""
        tape = self._record.new_empty(steps, len(self._record))
        for line in tape:
            (self._graph.replay if self._graph else self._step)()
            line.copy_(self._record)
        finished = []
        for row, records in enumerate(tape.T.cpu().numpy()):
            *closed, self._open[row] = np.split(
                np.concatenate([self._open[row], records]),
                np.flatnonzero(records & IS_FIRST) + len(self._open[row]),
            )
            finished += closed
        return _conversations(finished, self._openings)

    def unfinished(self) -> list[Conversation]:
        return _conversations(self._open, self._openings)

    @torch.no_grad()
    def _step(self) -> None:
        spans = None if self._spans is None else self._spans[:, self._opening]
        logits = self._teacher.decode(self._token, self._position, self._cache, spans)

        fresh = (self._program[self._pointer] == END) | (self._position + 1 == self._ends[self._opening])
        script = torch.randint_like(self._token, len(self._starts))
        pointer = torch.where(fresh, self._starts[script], self._pointer)
        self._opening.copy_(torch.where(fresh, self._script_openings[script], self._opening))
        self._temperature.copy_(torch.where(fresh, self._any_of(self._choices), self._temperature))
        self._position.copy_(torch.where(fresh, self._sizes[self._opening], self._position + 1))

        order = self._program[pointer]
        free, replying, span = order < 0, order == REPLY, (-1 - order).clamp(min=0)
        drawn = draw(logits, torch.where(replying, self._temperature, USER_TEMPERATURE), LOG_MIN_P)
        written = self._written + 1
        # The script's next token takes the place of one that ends the turn, or ends a span with a new line.
        broke = (written >= self._least[span]) & self._breaks[span, drawn]
        stopped = free & (self._stops[drawn] | (broke & self._newlines[drawn]))
        done = ~free | stopped | broke | (written >= self._most[span])
        self._token.copy_(torch.where(stopped, self._program[pointer + 1], torch.where(free, drawn, order)))
        self._written.copy_(torch.where(done, 0, written))
        self._pointer.copy_(pointer + done + stopped)
        flags = replying * IS_REPLY + fresh * IS_FIRST + (self._temperature == 0) * IS_GREEDY
        self._record.copy_(self._token * FLAGS + self._opening * OPENING + flags)

    def _any_of(self, values: Tensor) -> Tensor:
        return values[torch.randint_like(self._token, len(values))]

    def _capture(self) -> torch.cuda.CUDAGraph:
        self._step()  # compiles
        torch.cuda.empty_cache()  # the graph gets memory of its own
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self._step()
        self._pointer.fill_(len(self._program) - 1)
        return graph


def _openings_of(scripts: Scripts, openings: Openings) -> NDArray[np.int64]:
    """For each script, the number of the last opening that it starts with, and follows with a token."""
    program, numbers = scripts.program, np.zeros_like(scripts.starts)
    for number, opening in enumerate(openings):
        matching = np.arange(len(numbers))
        for place, token in enumerate(opening):
            matching = matching[program[scripts.starts[matching] + place] == token]
        numbers[matching[program[scripts.starts[matching] + len(opening)] >= 0]] = number
    return numbers


def _conversations(tapes: list[NDArray[np.int64]], openings: Openings) -> list[Conversation]:
    """Those with something to learn from, each cut after its last reply."""
    conversations = []
    for tape in tapes:
        replies = tape & IS_REPLY > 0
        if (replies[:-1] & replies[1:]).any():
            stop = np.flatnonzero(replies)[-1] + 1
            opening = np.array(openings[tape[0] % FLAGS // OPENING], np.int32)
            tokens = np.concatenate([opening, tape[:stop] // FLAGS], dtype=np.int32)
            replies = np.concatenate([np.zeros(len(opening), np.bool_), replies[:stop]])
            conversations.append(Conversation(tokens, replies, bool(tape[0] & IS_GREEDY)))
    return conversations
