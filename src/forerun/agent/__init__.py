"""The coding assistant: a model, tools that work in one folder, and the loop between them."""
