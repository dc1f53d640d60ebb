# The policy under every other one. Your own rules add to it.
#
# deny beats ask, ask beats allow, and allow beats `defaults`. Order in a file never matters.
# `sandbox check 'COMMAND'` explains a verdict, and `sandbox policy show` prints all layers merged.
version: 1

# What happens where no rule decides.
defaults:
  read_only: allow    # runs at once, with the workspace mounted read-only
  mutating: preview   # runs on a copy-on-write view; a person is asked only if something changed
  unknown: preview    # the same, for code that cannot be seen into: scripts, tests, builds
  unclear: preview    # the least for a command that the rules cannot be checked against, such as `eval "$x"`
  irreversible: allow # the least for a call that cannot be taken back; the two `preview`s above already ask about it
  host: ask           # a connection to a host that no rule names
  outside: ask        # reading a path outside the workspace

deny:
  # A deny rule matches however the command is spelled: with flags moved, bundled or in their long form,
  # with the program given by path, and inside pipes, substitutions and wrappers.
  - bash: sudo
    reason: &root Nothing in the sandbox can become root. Do without it, or ask the user to run this.
  - {bash: doas, reason: *root}
  - {bash: su, reason: *root}
  - {bash: pkexec, reason: *root}
  - bash: rm -r /
    reason: That would remove the whole file system. Name the folder that you mean.
    examples:
      match: [rm -rf /, /bin/rm -fR /*, rm --recursive --force --no-preserve-root /]
      no_match: [rm -rf build, rm -rf /tmp/scratch]
  - bash: rm -r ~
    reason: That would remove the home folder. Name the folder that you mean.
    examples: {match: [rm -rf ~/, rm -rf "$HOME", cd && rm -rf *], no_match: [rm -rf ~/.cache/old]}
  - bash: mkfs*
    reason: &disks The sandbox has no disks to format. Ask the user to run this.
  - {bash: mke2fs, reason: *disks}
  - {bash: mkswap, reason: *disks}
  - {bash: wipefs, reason: *disks}
  - bash: sandbox trust
    reason: &person Only the user can do that. Tell them what you need.
  - {bash: sandbox approve, reason: *person}
  - {bash: sandbox restore, reason: *person}

  # Path rules are gitignore patterns. `//` starts at the root of the file system, and `~` at the home folder.
  - edit: //dev/**
    except: [//dev/null, //dev/zero, //dev/full, //dev/tty, //dev/std*, //dev/fd, //dev/shm, //dev/tcp, //dev/udp]
    reason: Devices cannot be written. Write to a file in the workspace or in /tmp.

  # A denied read is hidden: masked in every lane, so that no tool or script can open it.
  # The patterns in this file, unlike your own, spare what git checked out and what came with a dependency.
  # To give one command a hidden file, see `with`. To stop hiding one, list it under `exempt`.
  - read: .env
    # A virtualenv is sometimes called .env.
    except: ["**/.env/bin/", "**/.env/lib*", "**/.env/include/", "**/.env/share/", "**/.env/pyvenv.cfg"]
    reason: &secret It may hold secrets. Work without it, or ask for it in the first line of the one command that needs it, `# sandbox:` and then `files=PATH`.
  - read: .env[._-]*
    except: ["**/.env*/bin/", "**/.env*/lib*", "**/.env*/pyvenv.cfg", "*[._-]example", "*[._-]sample", "*[._-]template", "*.tmpl", "*.tpl", "*.dist", "*.defaults", "*.schema", "*.d.ts", ".env.example.*", ".env.sample.*"]
    reason: *secret
  - {read: "?*.env", except: ["*example*.env", "*sample*.env", "*template*.env", "*.env/"], reason: *secret}
  - {read: .dev.vars, reason: *secret}
  - {read: .envrc.local, reason: *secret}

  # Private keys
  - {read: id_rsa*, except: &public ["*.pub"], reason: *secret}
  - {read: id_dsa*, except: *public, reason: *secret}
  - {read: id_ecdsa*, except: *public, reason: *secret}
  - {read: id_ed25519*, except: *public, reason: *secret}
  - read: "*.pem"
    except: ["*cert*.pem", "*crt.pem", "*bundle*.pem", "*chain.pem", "*root*.pem", "ca.pem", "*[._-]ca.pem", "ca[._-]*.pem", "*pub*.pem"]
    reason: *secret
  - {read: "*key*.pem", except: ["*pub*.pem"], reason: *secret}
  - {read: "*priv*.pem", reason: *secret}
  - {read: "*.key", except: ["*pub*.key", "*.key/"], reason: *secret}
  - {read: "*.p8", reason: *secret}
  - {read: "*.p12", reason: *secret}
  - {read: "*.pfx", reason: *secret}
  - {read: "*.ppk", reason: *secret}
  - {read: "*.jks", except: ["*trust*.jks", "cacerts.jks"], reason: *secret}

  # Credential files, at any depth
  - {read: .ssh/, reason: *secret}
  - {read: .aws/, reason: *secret}
  - {read: .gnupg/, reason: *secret}
  - {read: .netrc, reason: *secret}
  - {read: .npmrc, reason: *secret}
  - {read: .pypirc, reason: *secret}
  - {read: .pgpass, reason: *secret}
  - {read: .my.cnf, reason: *secret}
  - {read: .git-credentials, reason: *secret}
  - {read: .vault-token, reason: *secret}
  - {read: credentials.json, reason: *secret}
  - {read: .credentials.json, reason: *secret}
  - {read: client_secret*.json, reason: *secret}
  - {read: "service[_-]account*.json", reason: *secret}
  - {read: "**/.docker/config.json", reason: *secret}
  - {read: "**/.kube/config", reason: *secret}
  - {read: "**/.cargo/credentials*", reason: *secret}

  # Credentials in the home folder
  - {read: ~/.ssh, reason: *secret}
  - {read: ~/.aws, reason: *secret}
  - {read: ~/.azure, reason: *secret}
  - {read: ~/.kube, reason: *secret}
  - {read: ~/.oci, reason: *secret}
  - {read: ~/.config/gcloud, reason: *secret}
  - {read: ~/.config/gh, reason: *secret}
  - {read: ~/.config/glab-cli, reason: *secret}
  - {read: ~/.config/git/credentials, reason: *secret}
  - {read: ~/.config/op, reason: *secret}
  - {read: ~/.config/rclone, reason: *secret}
  - {read: ~/.config/sops, reason: *secret}
  - {read: ~/.config/containers/auth.json, reason: *secret}
  - {read: ~/.config/pypoetry/auth.toml, reason: *secret}
  - {read: ~/.config/google-chrome, reason: *secret}
  - {read: ~/.config/chromium, reason: *secret}
  - {read: ~/.mozilla, reason: *secret}
  - {read: ~/.password-store, reason: *secret}
  - {read: ~/.local/share/keyrings, reason: *secret}
  - {read: ~/.local/share/uv/credentials, reason: *secret}
  - {read: ~/Library/Keychains, reason: *secret}
  - {read: ~/.cache/huggingface/token, reason: *secret}
  - {read: ~/.terraform.d/credentials.tfrc.json, reason: *secret}
  - {read: ~/.gem/credentials, reason: *secret}
  - {read: ~/.m2/settings.xml, reason: *secret}
  - {read: ~/.gradle/gradle.properties, reason: *secret}
  - {read: ~/.codex/auth.json, reason: *secret}
  - {read: ~/.gemini/oauth_creds.json, reason: *secret}
  - {read: ~/.claude.json, reason: *secret}
  - {read: ~/.*_history, reason: *secret}
  - {read: //etc/*shadow*, reason: *secret}

ask:
  # A path with an edit rule under ask or deny is protected: read-only for commands in the write lane, and
  # judged by that rule when a preview or a file tool changes it. These are run by the host, outside any sandbox.
  - edit: "**/.git/hooks"
    reason: &git git on the host runs what it names.
  - {edit: "**/.git/config", reason: *git}
  - {edit: "**/.git/config.worktree", reason: *git}
  - {edit: "**/.git/commondir", reason: *git}
  - {edit: "**/.git/modules/**/hooks", except: &refs ["**/.git/modules/**/refs/"], reason: *git}
  - {edit: "**/.git/modules/**/config", except: *refs, reason: *git}
  - {edit: "**/.git/worktrees/*/config.worktree", reason: *git}
  - {edit: .husky, reason: *git}
  - {edit: .githooks, reason: *git}
  - edit: .sandbox
    reason: It holds the policy that governs this call.
  - edit: .envrc
    reason: &host Programs on the host run what it names, by themselves.
  - {edit: .mcp.json, reason: *host}
  - {edit: .vscode, reason: *host}
  - {edit: .claude, reason: *host}
  - {edit: .codex, reason: *host}
  - {edit: .gemini, reason: *host}
  - {edit: .cursor, reason: *host}

  # These matter when the workspace is the home folder.
  - {edit: ~/.bashrc, reason: *host}
  - {edit: ~/.bash_profile, reason: *host}
  - {edit: ~/.bash_login, reason: *host}
  - {edit: ~/.profile, reason: *host}
  - {edit: ~/.zshrc, reason: *host}
  - {edit: ~/.zshenv, reason: *host}
  - {edit: ~/.zprofile, reason: *host}
  - {edit: ~/.gitconfig, reason: *git}
  - {edit: ~/.config/git, reason: *git}
  - {edit: ~/.config/fish, reason: *host}
  - {edit: ~/.config/autostart, reason: *host}
  - {edit: ~/.config/systemd, reason: *host}
  - {edit: ~/.local/bin, reason: *host}

# What a preview writes here does not count as a change. Only later previews see it.
caches:
  - __pycache__
  - .pytest_cache
  - .mypy_cache
  - .ruff_cache
  - .hypothesis
  - .import_linter_cache
  - .pytype
  - .eslintcache
  - .stylelintcache
  - .parcel-cache
  - .sass-cache
  - .turbo
  - "*.tsbuildinfo"
  - "**/node_modules/.cache"
  - "**/node_modules/.vite"
  - "**/node_modules/.vite-temp"
  - "**/node_modules/.vitest"
