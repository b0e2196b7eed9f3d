"""A loaded model that answers queries. The server, the agent and the Python interface all stand on it."""

import logging
import secrets
import weakref
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from forerun.cache.pages import PagePool
from forerun.config.settings import Settings
from forerun.contracts.errors import ContextError, ForerunError, ModelError, PromptError, SettingsError
from forerun.contracts.policy import Policy
from forerun.contracts.progress import Progress
from forerun.contracts.sampling import MAX_BIAS, Sampling
from forerun.drafters.history import History
from forerun.drafters.lookup import LookupDrafter
from forerun.generation.answer import Answer, Update
from forerun.generation.prompts import encode_query, with_turns
from forerun.generation.query import Query
from forerun.generation.recording import Recorder
from forerun.generation.reply import Job
from forerun.generation.scheduler_cache import SchedulerCache
from forerun.generation.worker import CLOSED, Worker
from forerun.loading.drafting import choose_drafters
from forerun.loading.plan import LoadPlan
from forerun.text import Tokenizer
from forerun.text.tools import MAX_SCHEMA_DEPTH, ReplyFormat, check_depth, detect_dialect, is_continued

if TYPE_CHECKING:
    from forerun.text.tools.constraint import Grammars

__all__ = ["Answer", "ChatModel", "Query", "Update", "check_stops"]

MAX_STOPS = 64
MAX_STOP_LENGTH = 256
"""Stop strings are sought between steps, where everyone waits for it."""
MAX_SUPPRESSED = 256
"""Each takes one of a request's places for a logit bias."""

_log = logging.getLogger(__name__)


def check_stops(settings: Settings) -> None:
    if len(settings.stop) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in settings.stop):
        raise SettingsError(f"stop takes at most {MAX_STOPS} texts of {MAX_STOP_LENGTH} characters")


class ChatModel:
    """Its methods may be called from several threads, whose requests then share steps."""

    def __init__(self, plan: LoadPlan, progress: Progress | None = None, *, shared: bool = True) -> None:
        """A `shared` model answers others' chats: it needs a tokenizer, and no request may stall the rest."""
        source = plan.source
        self.name: str = source.name
        self._shared, self._vocab_size = shared, source.architecture.vocab_size
        self._tokenizer = tokenizer = source.tokenizer if shared or source.has_tokenizer else None
        self.settings = plan.settings.with_model_defaults(tokenizer.sampling_defaults if tokenizer else {})
        self._suppressed = _suppressed(tokenizer, self._vocab_size) if tokenizer else {}
        self.dialect = detect_dialect(tokenizer.template_source(with_tools=True) if tokenizer else "")
        if shared:
            if self.settings.raw_prompt:
                raise SettingsError("--raw-prompt is only for `forerun run`")
            check_stops(self.settings)
            _ = (
                self._grammars
            )  # now, since building it holds Python's lock for long enough to stall a request
        self.context = plan.context
        """The most tokens that a prompt and its reply can have together."""
        self.drafters = plan.drafters
        """The names of those that are loaded."""
        recorder = None
        if folder := self.settings.record:
            recorder = Recorder(
                Path(folder), self.settings.record_space_mb << 20, self.name, source.tokenizer
            )
        loaded = plan.load(progress)
        if isinstance(lookup := loaded.engine.speculator.drafters.get(LookupDrafter.name), LookupDrafter):
            lookup.history = History(self.settings.lookup_history)
        self._plan: LoadPlan | None = plan
        self._pool: PagePool | None = loaded.engine.runner.pool
        self._backend_name = loaded.backend.name
        self._worker = Worker(loaded, SchedulerCache.open(plan, loaded), recorder)
        self._close = weakref.finalize(self, self._worker.close)

    @property
    def plan(self) -> LoadPlan:
        if self._plan is None:
            raise ForerunError(CLOSED)
        return self._plan

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None and self._plan is None:
            raise ModelError(f"{self.name} has no tokenizer")
        return self._tokenizer or self.plan.source.tokenizer  # which says what is missing

    @property
    def is_running(self) -> bool:
        return self._worker.is_running

    def pages(self) -> tuple[int, int]:
        """Those that requests hold, and all."""
        pool = self._pool
        return (pool.size - pool.available, pool.size) if pool else (0, 0)

    def configure(self, **options: Any) -> None:
        """Change the defaults for the requests that start from now on."""
        settings = self.settings.for_request(options)
        self.policy(settings)
        self.settings = settings

    def policy(self, settings: Settings | None = None) -> Policy:
        """How a request with these settings speculates, with the backend's defaults filled in."""
        settings = settings or self.settings
        return settings.policy(self._backend_name, choose_drafters(settings, self.drafters))

    def count(self, query: Query) -> int:
        """The prompt's tokens. Far beyond the context, an estimate."""
        settings = self._settings_for(query)
        query = with_turns(query, settings.raw_prompt)
        try:
            return len(encode_query(self.plan.source, self.dialect, query, settings, self.context).ids)
        except ContextError as overflow:
            return overflow.tokens

    def prepare(self, query: Query) -> Answer:
        """All the work and all the refusals that come before the engine."""
        self._worker.check_process()
        settings = self._settings_for(query)
        if self._shared:
            check_stops(settings)
        query = with_turns(query, settings.raw_prompt)
        tools = query.callable_tools()
        check_depth(query.schema, MAX_SCHEMA_DEPTH, "the schema")
        if is_continued(query.turns) and (query.must_call or query.schema is not None):
            raise PromptError("a final assistant message cannot be continued under a schema or a forced call")
        biases = self._suppressed | dict(query.biases(self._vocab_size))
        sampling = _sampling(settings, tuple(sorted(biases.items())))
        policy = self.policy(settings if query.speculate else replace(settings, draft=("none",)))

        ids, thinking = encode_query(self.plan.source, self.dialect, query, settings, self.context)
        is_raw = settings.raw_prompt or query.prompt is not None
        shape = ReplyFormat(
            dialect=ReplyFormat().dialect
            if is_raw and not tools
            else self.dialect,  # raw text has no channels
            thinking=thinking,
            tools=tools,
            must_call=query.must_call,
            must_not_call=query.must_not_call and bool(self._stop_ids(query)),  # a grammar needs one to end
            parallel=query.parallel,
            schema=query.schema,
            thinking_budget=query.thinking_budget,
        )
        has_grammar = bool(tools) or query.schema is not None or shape.must_not_call
        has_budget = query.thinking_budget is not None and thinking != "no"
        constraint = self._grammars.constrain(shape) if has_grammar or has_budget else None
        job = Job(
            ids=ids,
            settings=settings,
            sampling=sampling,
            policy=policy,
            shape=shape,
            stop_ids=frozenset() if settings.ignore_eos and not has_grammar else self._stop_ids(query),
            continuing=is_raw or is_continued(query.turns),
            score_prompt=query.prompt_logprobs,
        )
        return Answer(job, self._tokenizer, constraint, self._worker)

    def close(self) -> None:
        """Cancel the running requests, stop the threads and free the weights."""
        self._close()
        self._plan = self._pool = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def _grammars(self) -> "Grammars":
        from forerun.text.tools.constraint import Grammars  # its library is slow to import

        return Grammars(self.tokenizer, self._vocab_size)

    def _settings_for(self, query: Query) -> Settings:
        limit = query.options.get("max_tokens")
        if limit == 0 and type(limit) is int:  # which is no use as a default, so the setting refuses it
            return replace(self.settings.for_request({**query.options, "max_tokens": None}), max_tokens=0)
        return self.settings.for_request(query.options)

    def _stop_ids(self, query: Query) -> frozenset[int]:
        if self._tokenizer is None:
            return frozenset()
        return self._tokenizer.stop_ids if query.suffix is None else self._tokenizer.infill_stop_ids


def _suppressed(tokenizer: Tokenizer, vocab_size: int) -> dict[int, float]:
    """The biases that keep the tokens which the model's files forbid from being drawn."""
    ids = sorted(i for i in tokenizer.suppressed_ids if i < vocab_size)
    if len(ids) > MAX_SUPPRESSED:
        _log.warning(
            "%s lists %d suppress_tokens; only the first %d apply", tokenizer.name, len(ids), MAX_SUPPRESSED
        )
    return dict.fromkeys(ids[:MAX_SUPPRESSED], -MAX_BIAS)


def _sampling(settings: Settings, biases: tuple[tuple[int, float], ...]) -> Sampling:
    chosen = {
        each.name: getattr(settings, each.name) for each in fields(Sampling) if each.name != "logit_bias"
    }
    if settings.seed is None:
        chosen["seed"] = secrets.randbits(32)
    return Sampling(**chosen, logit_bias=biases)
