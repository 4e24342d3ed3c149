"""An environment in plain turns, for `data/tasks.jsonl`. From the project's root, it is `examples.boxes:Boxes`."""

import random
import re

COLOURS = ["red", "green", "blue", "yellow", "black", "white"]
THINGS = ["coin", "ring", "key", "shell", "map", "spoon", "feather", "candle", "button", "stone", "ticket", "whistle"]


class Boxes:
    """Open the box that the note names, and then say what lay underneath."""

    def reset(self, seed, **row):
        chance = random.Random(seed)
        self.boxes, (self.cover, self.prize) = chance.sample(COLOURS, 3), chance.sample(THINGS, 2)
        self.right, self.opened, self.won = chance.choice(self.boxes), False, False
        first, second, third = self.boxes
        return f"The prize is in the {self.right} box. Which box do you open: {first}, {second} or {third}?"

    def reply(self, answer):
        words = set(re.findall(r"[a-z]+", answer.lower()))
        if self.opened:
            self.won = words.intersection(THINGS) == {self.prize}
            return None
        self.opened = words.intersection(COLOURS) == {self.right}
        return f"Inside, a {self.prize} lies under a {self.cover}. Which thing is underneath?" if self.opened else None

    def get_reward(self):
        return 1.0 if self.won else 0.3 * self.opened
