"""Clocks for races with no GPU. A child process imports them from here."""


class Ledger:
    """A clock that moves only when a call says what it cost."""

    def __init__(self):
        self.now = 0

    def chain(self, call, length):
        return lambda: [call(place) for place in range(length)]

    def mark(self):
        return self.now

    def microseconds(self, start, end):
        return end - start


class Priced(Ledger):
    """Makes each call once. One that returns a number costs that, and cuBLAS costs 30."""

    def chain(self, call, length):
        returned = call(length - 1)
        cost = returned if isinstance(returned, int) else 30
        return lambda: setattr(self, "now", self.now + cost * length)
