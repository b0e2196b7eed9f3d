"""Commands whose `--help` has examples and groups, and that take other engines' spellings."""

import textwrap
from typing import Any

from typer.core import TyperCommand, TyperGroup

from forerun.cli import foreign, terminal

EVERYDAY = "Options"
FOREIGN = "Kept from ds4 and lucebox (docs/settings.md describes them)"
SECTIONS = {
    "Server": "Server",
    "Text": "Sampling and text",
    "Terminal": "Showing replies",
    "Speculation": "Speculation",
    "Model": "Loading the model",
    "Batching": "Batching",
    "Cache": "Caches",
    "Report": "Reports",
}
"""The title of each group of settings, in the order that they are shown."""

EXAMPLES = {
    "forerun": (
        ("forerun run", "Chat with a small model."),
        ("forerun list --suggest", "See which models suit this machine."),
        ("forerun run smollm3", "Download a model, and chat with it."),
        ("forerun serve", "Serve your models to other programs."),
    ),
    "run": (
        ("forerun run smollm3", "Chat."),
        ('forerun run smollm3 "Why is the sky blue?"', "Answer once."),
        ('git diff | forerun run smollm3 "Review this."', "Add piped text."),
        ('forerun run smollm3 "A cat" --json-schema cat.json', "Answer in JSON."),
    ),
    "serve": (
        ("forerun serve", "Load stored models as requests name them."),
        ("forerun serve smollm3 --port 8080", "Serve one model."),
    ),
    "agent": (
        ("forerun agent smollm3", "Work in this folder."),
        ('forerun agent smollm3 "Fix the typo in README.md"', "Do one task."),
        ("forerun agent smollm3 --continue", "Go on with the latest conversation."),
    ),
    "inspect": (("forerun inspect smollm3 --ctx 16384", "See whether it fits with this context."),),
    "pull": (("forerun pull smollm3", "Download a model and its drafter."),),
    "list": (("forerun list --suggest", "See which models suit this machine."),),
    "rm": (("forerun rm smollm3", "Delete a model and its caches."),),
}
"""By command."""


def _write_examples(name: str | None, formatter: Any) -> None:
    if examples := EXAMPLES.get(name or ""):
        with formatter.section("Examples"):
            formatter.write_dl(examples, col_max=52)


class Command(TyperCommand):
    """Contexts and formatters are untyped here, since their classes differ between Typer's versions."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:  # as it is while a shell asks for completions
            takes_value = {
                flag: not getattr(option, "is_flag", False)
                for option in self.get_params(ctx)
                for flag in (*option.opts, *option.secondary_opts)
                if flag.startswith("-")
            }
            args, needless = foreign.respell(args, takes_value)
            if needless:
                terminal.note(f"note: ignoring {', '.join(needless)}, which Forerun does not need")
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_examples(self.name, formatter)
        sections: dict[str, list[tuple[str, str]]] = {
            title: [] for title in ("Arguments", EVERYDAY, *SECTIONS.values())
        }
        for each in self.get_params(ctx):
            if (record := each.get_help_record(ctx)) is None:
                continue
            if each.param_type_name == "argument":
                sections["Arguments"].append((record[0].split()[0], record[1]))  # without its Python type
            else:
                sections.setdefault(getattr(each, "rich_help_panel", None) or EVERYDAY, []).append(record)
        kept = sections.pop(FOREIGN, None)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)
        if kept:
            with formatter.section(FOREIGN):
                flags = (flag for spelled, _ in kept for flag in spelled.split() if flag.startswith("-"))
                for line in textwrap.wrap(" ".join(flags), formatter.width - 4, break_on_hyphens=False):
                    formatter.write_text(line)


class Program(TyperGroup):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_examples("forerun", formatter)
        super().format_options(ctx, formatter)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """With each first sentence whole, where Typer would cut it at the end of the line."""
        shown = {name: command for name, command in self.commands.items() if not command.hidden}
        with formatter.section("Commands"):
            formatter.write_dl([(name, each.get_short_help_str(200)) for name, each in shown.items()])
