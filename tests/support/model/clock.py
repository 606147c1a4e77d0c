"""Processes on a virtual clock. Their threads are greenlets, so they can stop at any command."""

import heapq
from itertools import count

from greenlet import getcurrent, greenlet


class Clock:
    def __init__(self):
        self.now = 0.0
        self._events = []
        self._order = count()

    def __call__(self):
        return self.now

    def after(self, seconds, action):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action))

    def advance(self, seconds):
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.now, _, action = heapq.heappop(self._events)
            action()
        self.now = end


class Process:
    def __init__(self, clock):
        self.clock = clock
        self.alive = True
        self.frozen_until = 0.0
        self._traps = {}
        self._threads = set()

    def spawn(self, body, *args):
        thread = greenlet(lambda: body(*args))
        self._threads.add(thread)
        self.clock.after(0, lambda: self._resume(thread))

    def sleep(self, seconds):
        thread = getcurrent()
        self.clock.after(seconds, lambda: self._resume(thread))
        thread.parent.switch()

    def freeze(self, seconds):
        self.frozen_until = max(self.frozen_until, self.clock.now + seconds)

    def kill(self):
        self.alive = False

    def trap(self, point, action):
        """Do `action` when this process next reaches `point`."""
        self._traps[point] = action

    def reach(self, point):
        if action := self._traps.pop(point, None):
            action()
            self.sleep(0)

    def dispose(self):
        """A sleeping greenlet is never collected."""
        self.alive = False
        for thread in self._threads:
            thread.parent = getcurrent()
            thread.throw()

    def _resume(self, thread):
        if not self.alive:
            return
        if self.clock.now < self.frozen_until:
            self.clock.after(self.frozen_until - self.clock.now, lambda: self._resume(thread))
            return
        thread.parent = getcurrent()
        thread.switch()
        if thread.dead:
            self._threads.discard(thread)
