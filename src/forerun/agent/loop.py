"""Ask the model, carry out its calls, tell it the results, and again, until it has no more calls."""

import contextlib
import re
from collections.abc import Sequence
from typing import Protocol

from forerun.agent.fitness import is_small
from forerun.agent.history import Conversation
from forerun.agent.instructions import ProjectInstructions
from forerun.agent.tools import LOOKING, TOOLS, Toolbox
from forerun.agent.window import prompt_limit, shrink
from forerun.agent.workspace import ToolError, Workspace
from forerun.contracts.errors import ContextError, ForerunError
from forerun.generation.answer import Answer
from forerun.generation.chat import ChatModel
from forerun.generation.completion import Completion
from forerun.generation.query import Query
from forerun.text.tools import Call, Turn

INSTRUCTIONS = """\
You are a coding assistant, working in the user's project. Do what the user asks by calling the tools. \
Change only what is needed, with edit_file, in files that you have seen. Edit before you run anything. \
Paths are relative to the project. When the work is done, say so in one sentence."""

MAX_RESULT_CHARACTERS = 24_000
LISTING_CHARACTERS = 1_000
MAX_REPEATS = 3
"""Of the same calls with the same results, before the model is taken to be stuck."""

REMINDER = """\
No file has been changed: showing code does not change it. If the task asks for a change, make it now with a \
call. If it only asks a question, say that you are done."""
DECLINED = "The user declined this."
SKIPPED = "Not carried out, or not to its end: the user stopped the work."


class UnfinishedError(ForerunError):
    """The work stopped before the model said that it was done. The conversation can go on."""


class Console(Protocol):
    def say(self, text: str, thinking: bool) -> None:
        """The next piece of a reply."""

    def replied(self, completion: Completion) -> None: ...

    def note(self, line: str) -> None: ...

    def permit(self, preview: str, question: str) -> bool: ...


class Agent:
    def __init__(
        self, model: ChatModel, conversation: Conversation, console: Console, max_steps: int
    ) -> None:
        self.conversation = conversation
        self._model, self._console, self._max_steps = model, console, max_steps
        # A character for each token of context makes a result a quarter to a third of it.
        self._toolbox = Toolbox(Workspace(conversation.workspace), min(MAX_RESULT_CHARACTERS, model.context))
        self._project = ProjectInstructions(self._toolbox.workspace.root, self._toolbox.limit, console.note)
        self._window = list(conversation.turns)
        self._opening: list[Turn] = []  # kept for the next task, if this one is refused
        self._unsaved = False
        self._may_remind = False  # once for each task, and only until something has been done
        self._written: Call | None = None  # the latest call, if it changed a file

    def work(self, task: str) -> None:
        """Raises UnfinishedError, or ContextError for a task that cannot fit; that one is not kept."""
        opening = self._opening = self._opening or self._introduction()
        system = [turn for turn in (*opening, *self._window) if turn.role == "system"]
        if (size := self._count([*system, Turn("user", task)])) >= self._model.context:
            raise ContextError(size, self._model.context)
        self._written = None
        self._add(*opening, *self._named_files(task), Turn("user", task))
        self._opening = []

        rounds = []
        barred: set[str] = set()
        self._may_remind = is_small(self._model)
        for step in range(1, self._max_steps + 1):
            calls = self._ask([tool.name for tool in TOOLS if tool.name not in barred])
            if not calls:
                if step < self._max_steps and self._remind():
                    continue
                return
            results = self._carry_out(calls)
            rounds.append(([call[1:] for call in calls], results))
            if rounds[-MAX_REPEATS:] == rounds[-1:] * MAX_REPEATS:
                raise UnfinishedError("the model keeps making the same calls")
            # Looking again has shown nothing new, so the next reply must do something else.
            barred = {call.name for call in calls} & LOOKING if rounds[-2:] == rounds[-1:] * 2 else set()
        raise UnfinishedError(f"the model is not done after {self._max_steps} steps (--max-steps)")

    def _remind(self) -> bool:
        """Small models often show a change in place of making it, or overlook that their edit failed."""
        before, reply = self.conversation.turns[-2:]
        failed = before.role == "tool" and before.text.startswith("Error: ")
        if not self._may_remind or not (failed or "```" in reply.text):
            return False
        self._may_remind = False
        self._console.note("nothing has been changed; asking the model whether it is done")
        self._add(Turn("system", REMINDER))  # as the user's, it would count as the task when room is made
        return True

    def _introduction(self) -> list[Turn]:
        """The files are listed after the system message, so that conversations share a longer prefix."""
        workspace = self._toolbox.workspace
        project = self._project.for_folder(workspace.root)
        if self._window:  # a resumed conversation is told of instructions that have changed since
            return [] if any(project in turn.text for turn in self._window) else [Turn("user", project)]
        files = self._toolbox.listing(
            map(workspace.name_of, workspace.files(workspace.root)), LISTING_CHARACTERS
        )
        system = "\n\n".join(filter(None, (INSTRUCTIONS, self._model.settings.system, project)))
        return [Turn("system", system), Turn("user", f"The project's files:\n{files}")]

    def _with_instructions(self, text: str, path: str) -> str:
        """Followed by those of the folders on the way to this file, the first time."""
        folder = self._toolbox.workspace.locate(path).parent
        return "\n\n".join(filter(None, (text, self._project.for_folder(folder))))

    def _named_files(self, task: str) -> list[Turn]:
        """Showing them unasked saves a step, and it is between steps that small models lose their way."""
        words = dict.fromkeys(
            word.rstrip(".") for word in re.findall(r"[\w./-]+", task) if "." in word.rstrip(".")
        )
        turns, room = [], self._toolbox.limit
        for name in words:
            with contextlib.suppress(ToolError, OSError):
                text = self._toolbox.plan("read_file", {"path": name}).perform()
                if len(text) <= room:
                    room -= len(text)
                    self._console.note(f"read_file {name}")
                    shown = f"This is {name}:\n```\n{text.rstrip()}\n```"
                    turns.append(Turn("user", self._with_instructions(shown, name)))
        return turns

    def _add(self, *turns: Turn) -> None:
        self.conversation.turns += turns
        self._window += turns
        known_as = self.conversation.id
        try:
            self.conversation.save()
        except OSError as problem:
            if not self._unsaved:
                self._console.note(f"the conversation cannot be saved: {problem.strerror or problem}")
            self._unsaved = True
        if self.conversation.id != known_as:
            self._console.note(
                f"another agent has gone on with {known_as}, so this one continues as {self.conversation.id}"
            )

    def _count(self, turns: Sequence[Turn]) -> int:
        return self._model.count(Query(turns=turns, tools=TOOLS))

    def tokens_used(self) -> int:
        """What the next prompt has before its task."""
        return self._count([*self._window, Turn("user", "?")]) if self._window else 0

    def _make_room(self, limit: int) -> bool:
        """False if it changed nothing."""
        if self._count(self._window) <= limit:
            return False
        before, self._window = self._window, shrink(self._window, self._count, limit)
        if self._window != before:
            self._console.note("the context is full: the model no longer sees the oldest results and turns")
        return self._window != before

    def _ask(self, allowed: Sequence[str]) -> list[Call]:
        context = self._model.context
        self._make_room(prompt_limit(context))
        answer = self._generate(allowed)
        filled = answer.prompt_tokens + len(answer.result().tokens) >= context
        if answer.ending == "length" and filled and self._make_room(context // 3):
            answer = self._generate(allowed)
        cut = answer.ending == "length"
        number = len(self.conversation.turns)
        calls = [
            Call(f"call_{number}_{place}", part.name, part.arguments)
            for place, part in enumerate(answer.parts)
            if part.whole and not cut
        ]
        self._add(Turn("assistant", answer.text(), reasoning=answer.text("reasoning"), calls=calls))
        if cut:
            raise UnfinishedError("the reply was cut off, so none of its calls was run (--ctx, --tokens)")
        return calls

    def _generate(self, allowed: Sequence[str]) -> Answer:
        answer = self._model.prepare(Query(turns=self._window, tools=TOOLS, allowed=allowed))
        try:
            for update in answer.updates():
                for _, part, text in update.deltas:
                    if part.kind != "call":
                        self._console.say(text, thinking=part.kind == "reasoning")
        finally:
            answer.cancel()
        self._console.replied(answer.result())
        return answer

    def _carry_out(self, calls: Sequence[Call]) -> list[str]:
        """Every call gets a result, however this ends, so that the conversation can go on."""
        results: list[str] = []
        try:
            for call in calls:
                result = self._perform(call)
                results.append(DECLINED if result is None else result)
                if result is None:
                    raise UnfinishedError("stopped, because a call was declined")
        finally:
            texts = [*results, *[SKIPPED] * len(calls)]
            self._add(
                *(Turn("tool", text, call_id=call.id) for call, text in zip(calls, texts, strict=False))
            )
        return results

    def _perform(self, call: Call) -> str | None:
        shown = [str(call.arguments[key]) for key in ("text", "path") if key in call.arguments]
        self._console.note(" ".join([call.name, *shown]))
        # An edit that keeps its old text would apply again.
        if self._written and self._written[1:] == call[1:]:
            self._console.note("  just done, and not repeated")
            return "That was just done, so it was not repeated."
        self._written = None
        try:
            action = self._toolbox.plan(call.name, call.arguments)
            if action.question and not self._console.permit(action.preview, action.question):
                return None
            result = action.perform()
            self._may_remind &= not action.question
            if call.name in ("read_file", "write_file", "edit_file"):
                result = self._with_instructions(result, call.arguments["path"])
        except (ToolError, OSError) as problem:
            reason = getattr(problem, "strerror", None) or problem
            self._console.note(f"  failed: {str(reason).splitlines()[0]}")
            return f"Error: {reason}"
        if call.name == "run_command":
            for line in result.splitlines()[-20:]:
                self._console.note(f"  {line}")
        elif action.question:
            self._written = call
            result += "\nIf the task is now done, say so without a call."
        elif call.name not in LOOKING:
            self._console.note("  no change")
        return result
