# The image of the gateway and the workers. Build it from the repository's root:
#
#   docker build --file images/kubernetes.Dockerfile --tag registry.example.com/sandbox:TAG .
#
# A sandbox that names no image of its own runs its commands with this image's programs. Add to them with PACKAGES, or
# with another Debian-like BASE.
ARG BASE=debian:stable-slim
FROM ${BASE}

ARG PACKAGES=""
USER root
RUN set -eu; \
    wanted="$PACKAGES"; \
    for pair in bwrap:bubblewrap git:git rg:ripgrep ps:procps curl:curl ssh:openssh-client tini:tini \
            update-ca-certificates:ca-certificates; do \
        command -v "${pair%:*}" >/dev/null || wanted="$wanted ${pair#*:}"; \
    done; \
    python3 -c 'import ensurepip' 2>/dev/null || wanted="$wanted python3-venv"; \
    if [ -n "$wanted" ]; then \
        apt-get update; \
        DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends $wanted; \
        rm -rf /var/lib/apt/lists/*; \
    fi; \
    echo 'sandbox:x:1000:1000::/home/sandbox:/bin/bash' >>/etc/passwd; \
    echo 'sandbox:x:1000:' >>/etc/group; \
    install -d -o 1000 -g 1000 /home/sandbox

# .dockerignore names what is copied. A pod's root is read-only, so the bytecode must be made now.
COPY . /usr/src/sandbox
RUN set -eu; \
    cd /usr/src/sandbox; \
    python3 -m venv /tmp/installer; \
    /tmp/installer/bin/pip install --quiet --no-cache-dir --disable-pip-version-check --constraint requirements.lock uv; \
    python3 -m venv --without-pip /opt/sandbox; \
    /tmp/installer/bin/uv pip install --quiet --no-cache --compile-bytecode --python /opt/sandbox/bin/python \
        --constraint requirements.lock '.[kubernetes]'; \
    ln -s /opt/sandbox/bin/sandbox /usr/local/bin/sandbox; \
    rm -rf /tmp/installer

USER 1000:1000
ENV HOME=/home/sandbox LANG=C.UTF-8
ENTRYPOINT ["tini", "--", "sandbox"]
