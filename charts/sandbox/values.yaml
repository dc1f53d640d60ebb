# docs/kubernetes.md explains these.

image:
  # Required. Build it from images/kubernetes.Dockerfile.
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets, for this image and for task images.
  pullSecrets: []

# What clients may ask for, in order: the first is the default, and is kept warm. Each is a shipped policy's name, or
# `{name: NAME, policy: ...}` with a policy as a mapping or as text.
policies: [default, read-only, evaluation, task]
# It binds every sandbox. A mapping, or text as in `--set-file managedPolicy=managed.yaml`.
managedPolicy: null

# How many pods of the product's own image wait to be claimed.
warm: 2
# Task images that clients may ask for: `{name: IMAGE-OR-GLOB}`, and for a warm pool also `warm: N` and perhaps `workdir:`.
images: []
# The `--prefix` that you gave to `sandbox image pack`, such as registry.example.com/tasks/.
packedImagePrefix: ""

worker:
  resources:
    requests: {cpu: 100m, memory: 256Mi, ephemeral-storage: 1Gi}
    limits: {memory: 4Gi, ephemeral-storage: 20Gi}
  runtimeClassName: ""
  # A profile that you have put on every node, relative to the kubelet's seccomp folder. The worker filters itself in any case.
  seccompProfile: ""
  # On nodes with AppArmor, the runtime's default profile refuses every mount, and so every lane.
  appArmorProfile: {type: Unconfined}
  seLinuxOptions: {}
  # A pod is given up this long after its node was found to be lost.
  lostNodeSeconds: 60
  annotations: {}
  labels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

# For `create(volume=True)`.
volumes:
  enabled: true
  # By default, the cluster's.
  storageClassName: ""
  size: 10Gi
  accessMode: ReadWriteOncePod

gateway:
  # For sandboxes that name no expiry of their own. Empty means never.
  expireIdle: 24h
  expireIdleVolumes: ""
  # More options of `sandbox gateway`, such as `--max-sandboxes=5000`.
  args: []
  # Such as SANDBOX_WEBHOOK_URL.
  env: []
  # A Secret to mount at /etc/sandbox-secrets, such as for a collector's `headers_file`. Workers never get it.
  secretName: ""
  # It holds the tokens, the audit logs and the records of sandboxes, and outlasts an uninstall.
  storage:
    storageClassName: ""
    size: 20Gi
    accessMode: ReadWriteOncePod
  resources:
    requests: {cpu: 500m, memory: 512Mi}
  lostNodeSeconds: 30
  annotations: {}
  labels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

service:
  type: ClusterIP
  port: 8400
  annotations: {}

# The https:// address at which people and agents reach the gateway, if an ingress or a load balancer is in front.
publicUrl: ""

tls:
  # False only where the proxy at `publicUrl` ends TLS.
  enabled: true
  # A Secret of the type kubernetes.io/tls. By default, the chart makes an authority and a certificate.
  secretName: ""
  # More names for the certificate that the chart makes.
  hosts: []

tokens:
  # A Secret whose keys are among `agent`, `approver` and `admin`. By default, the chart makes one.
  secretName: ""

# By which workers know the gateway. By default, the chart makes it. Else name a kubernetes.io/tls Secret, and give its
# self-signed certificate as text.
identity:
  secretName: ""
  certificate: ""

networkPolicy:
  enabled: true
  # What workers may not reach. A policy's `host` rules decide about the rest.
  privateRanges: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
  # More rules for workers, such as for a package mirror inside the cluster.
  egress: []

# It holds the gateway to unprivileged pods. Installing it takes rights over the whole cluster.
admissionPolicy:
  enabled: true

# Before an install or an upgrade, a trial pod proves that lanes work and that the policies load.
check:
  enabled: true
  timeoutSeconds: 240
