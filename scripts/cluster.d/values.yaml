# What suits the test cluster: it pulls nothing, all its pods share a few cores, and no test waits long for a lost node.
image:
  pullPolicy: Never
images:
  - name: localhost/*
worker:
  lostNodeSeconds: 5
  resources:
    requests: {cpu: 10m, memory: 64Mi, ephemeral-storage: 1Mi}
gateway:
  lostNodeSeconds: 5
  resources:
    requests: {cpu: 500m, memory: 128Mi}
