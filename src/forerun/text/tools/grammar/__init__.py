"""Writes the grammar of a reply, in the Lark dialect of llguidance."""

from forerun.text.tools.grammar.reply import write_grammar

__all__ = ["write_grammar"]
