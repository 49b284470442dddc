import random


class Environment:
    def reset(self, seed, **row):
        self.secret = random.Random(seed).randint(1, 8)
        return "Guess my number from 1 to 8. Reply with one digit."

    def step(self, reply):
        if reply.strip() == str(self.secret):
            return "Right.", 1.0, True
        return "Wrong. Guess again.", 0.0, False
