"""An environment in plain turns, for `data/tasks.jsonl`. From the project's root, it is `examples.quiz:Quiz`."""

import random
import re

THINGS = ["coin", "ring", "key", "shell", "map", "spoon", "feather", "candle", "button", "stone", "ticket", "whistle"]


class Quiz:
    """Two questions on one list. The second is asked only after a right answer, and does not repeat the list."""

    def reset(self, seed, **row):
        self.words, self.right = random.Random(seed).sample(THINGS, 3), 0
        return f"What is the last word of this list: {', '.join(self.words)}?"

    def reply(self, answer):
        named = set(re.findall(r"[a-z]+", answer.lower())).intersection(self.words)
        if named != {self.words[0 if self.right else -1]}:
            return None
        self.right += 1
        return "And what is the first word of that list?" if self.right == 1 else None

    def get_reward(self):
        return self.right / 2
