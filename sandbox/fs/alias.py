"""`Alias`: a workspace that lanes have at another path than the host does.

A fork's lanes have its copy at the parent's path, and an image's work folder keeps the image's path, so that absolute
paths in virtualenvs, links and build caches lead to the copy. All of the host's side goes by the host's path. The two
meet in three places: a call's paths are turned into the host's when they are analysed or resolved, rules are turned so
when they are loaded, and `LiveLane` turns whatever it sends into the lane's.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from sandbox.fs.paths import link_text, route, within


class Alias(NamedTuple):
    """Without the two folders, it leaves every path as it is, and is false."""

    host: str = ""
    lane: str = ""

    def __bool__(self) -> bool:
        return bool(self.host)

    def is_lanes(self, path: str) -> bool:
        """Whether a path is beneath the lanes' name, and not in the copy, which may itself lie there on the host."""
        return bool(self.host) and within(path, self.lane) and not within(path, self.host)

    def on_host(self, path: str) -> str:
        return self.host + path[len(self.lane) :] if self.is_lanes(path) else path

    def in_lane(self, path: str) -> str:
        return self.lane + path[len(self.host) :] if self.host and within(path, self.host) else path

    def text_on_host(self, text: str) -> str:
        """For a text with paths in it, such as the value of PATH."""
        return self._paths(self.lane).sub(lambda found: self.on_host(found[0]), text) if self.host else text

    def text_in_lane(self, text: str) -> str:
        return self._paths(self.host).sub(lambda found: self.in_lane(found[0]), text) if self.host else text

    def resolve(self, path: str) -> str:
        """Where a path of either kind leads in a lane, as the host calls that. The original's links are never read."""

        def read_link(step: str) -> str | None:
            return self.lane if step == self.host else link_text(self.on_host(step))

        return self.on_host(route(self.in_lane(self.unfolded(path)), read_link)[1])

    def unfolded(self, path: str) -> str:
        """What a path beside the copy means in a lane, as one does whose `..` has been folded away.

        A fork lies at its parent's path within a folder of its own, so the rest of such a path still tells where to.
        """
        own_folder = self.host.removesuffix(self.lane)
        is_beside = own_folder != self.host and path.startswith(own_folder + "/") and not within(path, self.host)
        return path[len(own_folder) :] if is_beside else path

    @staticmethod
    def _paths(folder: str) -> re.Pattern[str]:
        return re.compile(rf"(?<![\w./-]){re.escape(folder)}(?![\w.-])[\w./-]*")


NO_ALIAS = Alias()
