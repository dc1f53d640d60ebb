"""The host's symbolic links that lead to what a lane is shown, such as `~/code` when it points to another disk.

Lanes have every folder at its resolved path. People, virtualenvs and build caches spell the path by which the project
was entered, so the links on that way are made again in the lane. A link shows nothing by itself.
"""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace

from sandbox.fs.paths import beneath, covered, outermost, parents, route, within
from sandbox.lanes.plan import Mode, Mount
from sandbox.workspace.mounts.areas import RESERVED
from sandbox.workspace.mounts.masks import Masks

_THE_LANES_OWN = ("/tmp", "/var/tmp")
"""A lane writes in these, so they cannot be replaced by a folder of links."""


def links_near(workspace: str, home: str) -> Iterator[str]:
    """The links in the home folder and in the folders above the workspace that lead to it, into it or above it."""
    above = [folder for folder in parents(workspace) if not within(folder, "/tmp")]
    for folder in {"/", home, os.path.dirname(workspace), *above}.difference(_THE_LANES_OWN):
        try:
            with os.scandir(folder) as listing:
                links = [entry.path for entry in listing if entry.is_symlink()]
        except OSError:
            continue
        for link in links:
            if (end := os.path.realpath(link)) != "/" and (within(workspace, end) or within(end, workspace)):
                yield link


def links_to_show(spelled: Iterable[str], mounts: dict[str, Mount]) -> dict[str, str]:
    """The links on the way to these paths which a lane with these mounts lacks, each with where it ends."""
    on_the_way = {folder for target in mounts for folder in parents(target)}
    found: dict[str, str] = {}
    for links, end in map(route, spelled):
        if end in on_the_way or covered(end, mounts):
            lacking = (link for link in links if not beneath(link, mounts) and not covered(link, RESERVED))
            found |= {link: os.path.realpath(link) for link in lacking if os.path.dirname(link) not in _THE_LANES_OWN}
    return {link: end for link, end in found.items() if link not in mounts or mounts[link].mode is not Mode.LINK}


def with_links(mounts: dict[str, Mount], links: dict[str, str], masks: Masks, image: bool) -> dict[str, Mount]:
    """The mounts, and on each link's folder a copy that holds only the links and the mount points beneath it.

    Docker can add a link only to an image, so that is kept for the top of the file system.
    """
    if image:  # Its own /opt or /home must not be covered.
        links = {link: end for link, end in links.items() if link.count("/") > 2}
    if not links:
        return mounts
    result = {target: mount for target, mount in mounts.items() if not covered(target, links)}
    for target in mounts.keys() - result.keys():  # The toolchain is mounted at each of its spellings.
        link = next(step for step in (target, *parents(target)) if step in links)
        real = links[link] + target[len(link) :]
        result.setdefault(real, replace(mounts[target], target=real))
    for folder in outermost(os.path.dirname(link) for link in links if link.count("/") > 1):
        points = outermost(target for target in result if within(target, folder))
        inner = {link[len(folder) + 1 :]: end for link, end in links.items() if within(link, folder)}
        holes = {point[len(folder) + 1 :]: result[point].is_folder for point in points}
        result[folder] = Mount(masks.links(inner, holes), folder)
    return result | {link: Mount(end, link, Mode.LINK) for link, end in links.items() if link.count("/") == 1}
