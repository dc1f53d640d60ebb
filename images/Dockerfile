# Adds what the sandbox's lanes need to any Debian-like base. `sandbox image build` builds it.
ARG BASE=debian:stable-slim
FROM ${BASE}

# More Debian packages, separated by spaces.
ARG PACKAGES=""

USER root
# A base's own Python or git stays in use. If nothing is missing, the build needs no network.
RUN set -eu; \
    wanted="$PACKAGES"; \
    for pair in bash:bash git:git rg:ripgrep ps:procps curl:curl ssh:openssh-client update-ca-certificates:ca-certificates; do \
        command -v "${pair%:*}" >/dev/null || wanted="$wanted ${pair#*:}"; \
    done; \
    runs_the_runner() { python3 -I -S -c 'import ctypes, sys; sys.exit(sys.version_info < (3, 9))' 2>/dev/null; }; \
    runs_the_runner || wanted="$wanted python3"; \
    if [ -n "$wanted" ]; then \
        command -v apt-get >/dev/null || { echo "The base has no apt-get, and lacks:$wanted"; exit 1; }; \
        echo "Installing:" $wanted; \
        apt-get update; \
        DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends $wanted; \
        rm -rf /var/lib/apt/lists/*; \
    fi; \
    runs_the_runner || { echo "The base's python3 is older than 3.9, or lacks ctypes. Choose a newer base."; exit 1; }
