"""What each lane sees. The kernel enforces the sandbox's promises about files, through the mounts planned here.

A path is **hidden** if no command may read it, and **protected** if no command may change it unasked. A hidden path
gets a **mask** mounted over it, which nobody can open. A protected one is mounted read-only. Mounts have two gaps, and
most of this package exists to close them:

- A mount is fixed when its lane starts, and one on a file falls off when the host replaces that file. So the workspace
  is watched, the plan is checked before every call, and a lane whose plan has changed is replaced.
- Nothing can be mounted on a path that does not exist. So a protected path that a lane creates is moved away.

Read in this order. Each module feeds the next:

    git_settings      the user's git settings as lanes get them, and the hooks and filters that those name
    areas             the host's folders that lanes work in
    index             the entries in them that a rule may match, kept current with inotify
    guarded_paths     which paths are hidden and protected, and why
    watcher           runs those three again when a change may affect the answer
    planner           turns guarded paths into a lane's mounts, with `masks`, `rootfs`, `toolchain`, `gitfiles`,
                      `protecting_mounts` and `lane_links`
    quarantine        moves away new protected paths, unless `activity` shows that no lane made them
    hints             tells the model how the mounts may have shaped a result, with `named_paths` and `git_hints`
    mount_supervisor  the way in: one lock round all of the above, and the plan that each lane was last given
"""
