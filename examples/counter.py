class Environment:
    def reset(self, **row):
        self.count = 0
        return "Bring the counter to 7."

    def add(self, amount: int) -> int:
        """Add to the counter, and return its new value.

        Args:
            amount: How much to add.
        """
        self.count += amount
        return self.count

    def get_reward(self):
        return float(self.count == 7)
