"""Makes a real engine say what a test wants, by leaving its sampler one token at a time."""

import numpy as np


class Script:
    """Stands in for a reply's grammar, and fails the reply if the real one would not allow the text."""

    def __init__(self, tokenizer, text, grammar):
        self.tokens = [*tokenizer.encode(text, bos=False), max(tokenizer.stop_ids)]
        self.grammar, self.words = grammar, -(-tokenizer.size // 32)

    def masks(self, draft):
        right = max(n for n in range(len(draft) + 1) if list(draft[:n]) == self.tokens[:n])
        rows = np.zeros((min(right + 1, len(self.tokens)), self.words), np.uint32)
        for row, token in zip(rows, self.tokens, strict=False):
            row[token // 32] = 1 << token % 32
        return rows.view(np.int32)

    def forced(self):
        return self.tokens[:7]

    def advance(self, token):
        assert token == self.tokens.pop(0)
        return self.grammar is None or self.grammar.advance(token)

    def check(self):
        if self.grammar:
            self.grammar.check()


class Scripted:
    """While there are `lines`, each reply is the next of them. `prompts` has what the model was shown."""

    def __init__(self, model):
        self.lines, self.prompts = [], []
        prepare = model.prepare

        def scripted(query):
            answer = prepare(query)
            self.prompts.append(model.tokenizer.decode(answer.prompt_ids, controls=True))
            if self.lines:
                answer.constraint = Script(model.tokenizer, self.lines.pop(0), answer.constraint)
            return answer

        model.prepare = scripted
