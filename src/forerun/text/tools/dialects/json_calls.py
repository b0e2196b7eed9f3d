"""Spellings shared by the dialects in which a call is a JSON object with a name and arguments."""

NAMED = '{~"name": "'
HEADS = ('", "arguments": ', '", "parameters": ')

LIST_LEAD = "~[~" + NAMED
LIST_BETWEEN = "~}, " + NAMED
LIST_END = "~}~]"
